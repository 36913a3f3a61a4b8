"""Tables, figures and progress bars, whatever they show."""
