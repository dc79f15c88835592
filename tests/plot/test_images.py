import pytest
import torch
from numpy.testing import assert_allclose

from tests.support.calls import logits
from uqkernels import plot

GREY = logits(4, 6)


@pytest.mark.parametrize("image", [GREY, GREY[None], GREY.expand(3, 4, 6), GREY[..., None].expand(4, 6, 3)])
def test_a_coarse_map_covers_the_image(ax, image):
    scores = [[1, 2, 3], [4, 5, 600]]
    picture, overlay = plot.uncertainty_map(image, scores, log=True, score_name="vacuity", ax=ax).images
    assert_allclose(picture.get_array(), GREY)
    assert_allclose(overlay.get_array(), scores)
    assert overlay.get_extent() == picture.get_extent()
    assert (overlay.colorbar.ax.get_ylabel(), overlay.colorbar.ax.get_yscale()) == ("vacuity", "log")


@pytest.mark.parametrize(
    ("options", "limits", "extend"),
    [
        ({}, (1, 5), "neither"),
        ({"vmin": 0, "vmax": 4}, (0, 4), "max"),
        ({"vmin": 2, "log": True}, (2, 5), "min"),
        ({"vmax": torch.tensor(9.0)}, (1, 9), "neither"),
    ],
)
def test_the_colours_span_the_shown_scores_or_the_given_range(ax, options, limits, extend):
    scores = torch.tensor([[[1, torch.nan, 3], [4, 5, -600]]])
    overlay = plot.uncertainty_map(GREY, scores, mask=scores > 0, ax=ax, **options).images[1]
    assert (overlay.get_clim(), overlay.colorbar.extend) == (limits, extend)
    assert overlay.to_rgba(overlay.get_array())[..., 3].tolist() == [[1, 0, 1], [1, 1, 0]]


@pytest.mark.parametrize("log", [False, True])
def test_a_slice_without_any_foreground_shows_the_image_alone(ax, log):
    plot.uncertainty_map(
        GREY[None, None], GREY, mask=GREY > 99, log=log, ax=ax
    ).figure.draw_without_rendering()
    assert ax.images[1].get_array().mask.all()


def test_a_score_of_zero_takes_the_lowest_colour_of_a_logarithmic_bar(ax):
    overlay = plot.uncertainty_map(GREY, [[0, 1]], log=True, vmin=1e-3, ax=ax).images[1]
    assert overlay.norm(overlay.get_array()).tolist() == [[0, 1]]
