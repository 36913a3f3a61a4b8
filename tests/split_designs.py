"""A small model laid out as a large one would be."""

from dataclasses import replace

from lvmodels.data.sample import read_sample
from lvmodels.data.selection import Purpose
from lvmodels.design.sections import SectionBuilder


def split_by_levels(model):
    """The long-data model with a section for each level of its sparsest categorical covariate."""
    design, recipe = model._design, model._design.recipe
    sample = read_sample(
        recipe.parsed, design.dataset, Purpose(recipe.parsed.weights), recipe.outline
    )
    builder = SectionBuilder(recipe.layout, sample, False, split_cells=0, split_levels=2)
    sections, sources = zip(*builder.build(), strict=True)
    problem = replace(design.problem, sections=sections)
    return type(model)(replace(design, problem=problem, sources=sources))
