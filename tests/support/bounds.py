"""The accuracy table of docs/accuracy.md. `x` is the exact value."""

import math


def kl(x, classes, other_sum=0.0):
    return 1e-5 * x + 1e-6 * classes + 1e-6 * (x * other_sum).sqrt()


def data_term(x):
    return 1e-5 * x.abs() + 2e-6


def entropy(x):
    return data_term(x).minimum(1e-4 * x.abs() + 1e-30)


def jsd(x):
    return 1e-5 * x + 2e-6 * x.sqrt() + 1e-12


def log_prob(x):
    return entropy(x)


def varentropy(x, entropy):
    return 1e-4 * x + 1e-6 * entropy.square() + 1e-30


def mutual_information(x, strength):
    return 1e-5 * x + 2e-6 / (1 + strength)


def gaussian_nll(x, log_var):
    return 1e-5 * x.abs() + 1e-6 * (2 + log_var.abs())


def regression_nll(x, scale):
    """`scale` is Ω / να."""
    return 1e-5 * x.abs() + 2e-6 * (1 + scale.log().abs())


def relative(x):
    """Probabilities, strengths and preconditioned gradients."""
    return 1e-5 * x.abs() + 1e-30


def gradient_floor(classes):
    return 1e-6 * math.sqrt(classes)


def softmax_gradient_floor(p, temperature):
    return 2e-6 * p.square().sum(-1).sqrt() / temperature


def top_gradient(others, p_rest):
    """For a class with over 0.99 of the mass. `others` sums the magnitudes of the other classes' gradients.

    `p_rest` is given for a JSD, whose gradients vanish as the members agree, while their rounding does not.
    """
    return 1e-3 * others + 2e-5 * p_rest + 1e-30
