"""The formulas as papers and libraries write them: the baselines of the benchmark."""

import torch
import torch.nn.functional as F


def dirichlet_kl(alpha, dim=-1):
    strength = alpha.sum(dim, keepdim=True)
    classes = torch.full((), alpha.shape[dim], dtype=alpha.dtype, device=alpha.device)
    normaliser = torch.lgamma(strength).squeeze(dim) - torch.lgamma(classes) - torch.lgamma(alpha).sum(dim)
    return normaliser + ((alpha - 1) * (torch.digamma(alpha) - torch.digamma(strength))).sum(dim)


def _concentration(logits):
    return logits.float().clamp(-30, 30).exp() + 1


def evidential_loss(logits, target, dim=-1):
    alpha, index = _concentration(logits), target.unsqueeze(dim)
    data = alpha.sum(dim).log() - alpha.gather(dim, index).squeeze(dim).log()
    return (data + 0.1 / logits.shape[dim] * dirichlet_kl(alpha.scatter(dim, index, 1.0), dim)).mean()


def soft_evidential_loss(logits, target):
    alpha = _concentration(logits)
    data = alpha.sum(-1).log() - (target * alpha.log()).sum(-1)
    return (data + 0.1 / logits.shape[-1] * dirichlet_kl(target + (1 - target) * alpha)).mean()


def _mixture(logits, weights, gate):
    alpha = _concentration(logits)
    strength = alpha.sum(-1, keepdim=True)
    p, w = alpha / strength, weights / weights.sum(-1, keepdim=True)
    mean = (w.unsqueeze(-1) * p).sum(1)
    gated = mean * gate
    return alpha, strength, p, w, mean, gated / gated.sum(-1, keepdim=True)


def mixture_loss(logits, weights, target, gate):
    alpha, _, _, w, _, probs = _mixture(logits, weights, gate)
    data = -probs.gather(1, target.unsqueeze(1)).squeeze(1).log()
    return (data + 0.1 / logits.shape[-1] * (w * dirichlet_kl(alpha)).sum(1)).mean()


def entropy_of(p):
    return -(p * p.clamp(min=1e-30).log()).sum(-1)


def _expected_entropy(alpha, strength, p):
    return torch.digamma(strength + 1).squeeze(-1) - (p * torch.digamma(alpha + 1)).sum(-1)


def dirichlet_uncertainty(logits):
    alpha = _concentration(logits)
    strength = alpha.sum(-1, keepdim=True)
    p = alpha / strength
    total, aleatoric = entropy_of(p), _expected_entropy(alpha, strength, p)
    return total - aleatoric, total, aleatoric, *p.max(-1), strength, logits.shape[-1] / strength


def mixture_uncertainty(logits, weights, gate):
    alpha, strengths, p, w, mean, probs = _mixture(logits, weights, gate)
    total, aleatoric = entropy_of(mean), (w * _expected_entropy(alpha, strengths, p)).sum(1)
    strength = (w * strengths.squeeze(-1)).sum(1)
    return total - aleatoric, total, aleatoric, entropy_of(probs), *probs.max(-1), logits.shape[-1] / strength


def entropy(logits):
    log_p = F.log_softmax(logits, -1, dtype=torch.float32)
    return -(log_p.exp() * log_p).sum(-1)


def uncertainty_decomposition(logits):
    log_p = F.log_softmax(logits, -1, dtype=torch.float32)
    p = log_p.exp()
    total, aleatoric = entropy_of(p.mean(1)), -(p * log_p).sum(-1).mean(1)
    return total - aleatoric, total, aleatoric


def js_divergence(p_logits, q_logits):
    log_p, log_q = (F.log_softmax(z, -1, dtype=torch.float32) for z in (p_logits, q_logits))
    p, q = log_p.exp(), log_q.exp()
    log_mean = ((p + q) / 2).clamp(min=1e-30).log()
    return (p * (log_p - log_mean) + q * (log_q - log_mean)).sum(-1).mean() / 2


def kl_divergence(p_logits, q_logits):
    log_p, log_q = (F.log_softmax(z, -1, dtype=torch.float32) for z in (p_logits, q_logits))
    return F.kl_div(log_q, log_p, reduction="none", log_target=True).sum(-1).mean()


def token_scores(logits, target):
    """Only the two scores that a policy gradient with an entropy bonus differentiates."""
    log_p = F.log_softmax(logits, -1, dtype=torch.float32)
    return log_p.gather(-1, target.unsqueeze(-1)).squeeze(-1) - (log_p.exp() * log_p).sum(-1)


def gaussian_nll(mean, log_var, target):
    mean, log_var, target = mean.float(), log_var.float(), target.float()
    return (log_var + (-log_var).exp() * (target - mean).square()).mean() / 2


def fisher8_loss(mean, log_var, target, dim=None):
    """The gradients come from a surrogate whose value is then swapped for the NLL's."""
    mean, log_var, target = mean.float(), log_var.float(), target.float()
    with torch.no_grad():
        u = mean - target
        squared = (-log_var).exp() * u.square()
        v = 1 - squared
        nll = (log_var + squared).mean() / 2
        u, v = u / u.norm(dim=dim), v / v.norm(dim=dim)
    surrogate = (mean * u + log_var * v).sum()
    return surrogate + (nll - surrogate).detach()


def _normal_inverse_gamma(nu, alpha, beta):
    return F.softplus(nu.float()), F.softplus(alpha.float()) + 1, F.softplus(beta.float())


def evidential_regression_loss(gamma, nu, alpha, beta, target):
    nu, alpha, beta = _normal_inverse_gamma(nu, alpha, beta)
    residual, omega = target.float() - gamma.float(), 2 * beta * (1 + nu)
    nll = (torch.pi / nu).log() / 2 - alpha * omega.log() + (alpha + 0.5) * (nu * residual**2 + omega).log()
    nll = nll + torch.lgamma(alpha) - torch.lgamma(alpha + 0.5)
    return (nll + 0.01 * residual.abs() * (2 * nu + alpha)).mean()


def evidential_regression_uncertainty(nu, alpha, beta):
    nu, alpha, beta = _normal_inverse_gamma(nu, alpha, beta)
    aleatoric = beta / (alpha - 1)
    epistemic = aleatoric / nu
    return epistemic, aleatoric + epistemic, aleatoric


def _bernoulli_entropy(logits):
    return F.softplus(logits) - logits * logits.sigmoid()


def sigmoid_entropy(logits):
    return _bernoulli_entropy(logits.float())


def sigmoid_decomposition(logits):
    mean, aleatoric = logits.float().sigmoid().mean(0), _bernoulli_entropy(logits.float()).mean(0)
    total = -mean * mean.clamp(min=1e-30).log() - (1 - mean) * (1 - mean).clamp(min=1e-30).log()
    return total - aleatoric, total, aleatoric
