"""What the user wrote, checked without data."""
