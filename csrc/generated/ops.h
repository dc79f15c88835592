// The saved statistics, and each op's operands and sizes.
// Written by tools/generate_headers.py from uqkernels/ops/; do not edit.
// clang-format off
#pragma once

#include "call.h"

namespace uq {

template <class T>
struct MixtureStats {
  T grad_rest, grad_target, mean_kl;
};

template <class T>
struct MixtureHeadStats {
  T weight, inv_strength, alpha_target, alpha_rest, kl, kl_common_term;
};

template <class T>
struct CenterStats {
  T mean_logit, mean_logit_error, inv_count;
};

template <class T>
struct SoftMixtureStats {
  T inv_total, p_rest, mean_kl;
};

template <class T>
struct LabelStats {
  T top_label, inv_label_sum, label_rest;
};

template <class T>
struct SoftHeadStats {
  T weight, inv_strength, kl, kl_common_term;
};

template <class T>
struct SoftHeadBaseline {
  T baseline;
};

template <class T>
struct PairKlStats {
  T inv_strength, ratio, residual, delta_alpha, delta_beta, common_term, top_class, top_gap,
      top_grad_log_alpha;
};

template <class T>
struct UncertaintyStats {
  T inv_gated, entropy, strength;
};

template <class T>
struct HeadStats {
  T weight, inv_strength, excess, excess_grad_log;
};

template <class T>
struct HeadUncertainty {
  T aleatoric, epistemic;
};

template <class T>
struct UniformKlStats {
  T common_term;
};

template <class T>
struct EvidentialStats {
  T inv_total, linear, quadratic, target_grad_log_alpha, kl_common_term;
};

template <class T>
struct SoftEvidentialStats {
  T weight, inv_total, p_rest, kl_common_term, linear, damping, gap_grad;
};

template <class T>
struct NormStats {
  T residual_scale, z_scale, inv_u, inv_v;
};

template <class T>
struct SoftmaxStats {
  T row_max, inv_sum, mean_exponent;
};

template <class T>
struct TargetStats {
  T target_logit, p_rest;
};

template <class T>
struct MemberStats {
  T row_max, inv_sum, mean_exponent, weight, baseline, top_centered;
};

template <class T>
struct SoftmaxPairStats {
  T p_max, p_inv_sum, q_max, q_inv_sum, log_sum_ratio;
};

template <class T>
struct DivergenceStats {
  T kl, top_centered;
};

namespace declared {

struct DirichletKl {
  static constexpr const char* kName = "dirichlet_kl";
  enum { kAlpha };
  enum { kKl = kFirstOutput };
  static constexpr int kOptions = 0, kFixedMembers = 0;
  static constexpr int kRowStats = 1, kMemberStats = 0;
  static constexpr bool kDifferentiable = true;
  UQ_FN static int uniform_kl_stats_at() { return 0; }
};

struct DirichletPairKl {
  static constexpr const char* kName = "dirichlet_pair_kl";
  enum { kAlpha, kOther };
  enum { kKl = kFirstOutput };
  static constexpr int kOptions = 0, kFixedMembers = 0;
  static constexpr int kRowStats = 9, kMemberStats = 0;
  static constexpr bool kDifferentiable = true;
  UQ_FN static int pair_kl_stats_at() { return 0; }
};

struct Entropy {
  static constexpr const char* kName = "entropy";
  enum { kLogits, kTemperature };
  enum { kEntropy = kFirstOutput };
  static constexpr int kOptions = 0, kFixedMembers = 0;
  static constexpr int kRowStats = 3, kMemberStats = 0;
  static constexpr bool kDifferentiable = true;
  UQ_FN static int softmax_stats_at() { return 0; }
};

struct EvidentialLoss {
  static constexpr const char* kName = "evidential_loss";
  enum { kLogits, kScale, kPrior, kGate, kTarget, kKlWeight, kClassWeight };
  enum { kLoss = kFirstOutput };
  static constexpr int kOptions = 7, kFixedMembers = 0;
  static constexpr int kRowStats = 5, kMemberStats = 0;
  static constexpr bool kDifferentiable = true;
  UQ_FN static int evidential_stats_at() { return 0; }
};

struct EvidentialRegressionLoss {
  static constexpr const char* kName = "evidential_regression_loss";
  enum { kGamma, kNu, kAlpha, kBeta, kTarget, kMask, kRegWeight };
  enum { kLoss = kFirstOutput };
  static constexpr int kOptions = 2, kFixedMembers = 0;
  static constexpr int kRowStats = 0, kMemberStats = 0;
  static constexpr bool kDifferentiable = true;
};

struct EvidentialRegressionUncertainty {
  static constexpr const char* kName = "evidential_regression_uncertainty";
  enum { kNu, kAlpha, kBeta };
  enum { kTotal = kFirstOutput, kAleatoric, kEpistemic };
  static constexpr int kOptions = 1, kFixedMembers = 0;
  static constexpr int kRowStats = 0, kMemberStats = 0;
  static constexpr bool kDifferentiable = true;
};

struct Fisher8Loss {
  static constexpr const char* kName = "fisher8_loss";
  enum { kMean, kLogVar, kTarget, kMask };
  enum { kLoss = kFirstOutput };
  static constexpr int kOptions = 3, kFixedMembers = 0;
  static constexpr int kRowStats = 4, kMemberStats = 0;
  static constexpr bool kDifferentiable = true;
  UQ_FN static int norm_stats_at() { return 0; }
};

struct FisherPrecondition {
  static constexpr const char* kName = "fisher_precondition";
  enum { kMean, kLogVar, kTarget, kMask };
  enum { kNaturalGradMean = kFirstOutput, kNaturalGradLogVar };
  static constexpr int kOptions = 1, kFixedMembers = 0;
  static constexpr int kRowStats = 0, kMemberStats = 0;
  static constexpr bool kDifferentiable = false;
};

struct FisherProxy {
  static constexpr const char* kName = "fisher_proxy";
  enum { kLogits, kTarget };
  enum { kProxy = kFirstOutput };
  static constexpr int kOptions = 1, kFixedMembers = 0;
  static constexpr int kRowStats = 0, kMemberStats = 0;
  static constexpr bool kDifferentiable = false;
};

struct GaussianNll {
  static constexpr const char* kName = "gaussian_nll";
  enum { kMean, kLogVar, kTarget, kMask };
  enum { kLoss = kFirstOutput };
  static constexpr int kOptions = 3, kFixedMembers = 0;
  static constexpr int kRowStats = 0, kMemberStats = 0;
  static constexpr bool kDifferentiable = true;
};

struct JsDivergence {
  static constexpr const char* kName = "js_divergence";
  enum { kPLogits, kTemperature, kQLogits, kMask };
  enum { kLoss = kFirstOutput };
  static constexpr int kOptions = 2, kFixedMembers = 2;
  static constexpr int kRowStats = 0, kMemberStats = 6;
  static constexpr bool kDifferentiable = true;
  UQ_FN static int member_stats_at(int k) { return 0 + k * kMemberStats; }
};

struct KlDivergence {
  static constexpr const char* kName = "kl_divergence";
  enum { kPLogits, kTemperature, kQLogits, kMask };
  enum { kLoss = kFirstOutput };
  static constexpr int kOptions = 1, kFixedMembers = 2;
  static constexpr int kRowStats = 7, kMemberStats = 0;
  static constexpr bool kDifferentiable = true;
  UQ_FN static int softmax_pair_stats_at() { return 0; }
  UQ_FN static int divergence_stats_at() { return 5; }
};

struct MixtureLoss {
  static constexpr const char* kName = "mixture_loss";
  enum { kLogits, kScale, kPrior, kMemberScale, kWeights, kGate, kTarget, kKlWeight };
  enum { kLoss = kFirstOutput };
  static constexpr int kOptions = 6, kFixedMembers = 0;
  static constexpr int kRowStats = 3, kMemberStats = 6;
  static constexpr bool kDifferentiable = true;
  UQ_FN static int mixture_stats_at() { return 0; }
  UQ_FN static int mixture_head_stats_at(int k) { return 3 + k * kMemberStats; }
};

struct MixtureTargetKl {
  static constexpr const char* kName = "mixture_target_kl";
  enum { kLogits, kScale, kPrior, kMemberScale, kTarget };
  enum { kLoss = kFirstOutput };
  static constexpr int kOptions = 7, kFixedMembers = 0;
  static constexpr int kRowStats = 0, kMemberStats = 9;
  static constexpr bool kDifferentiable = true;
  UQ_FN static int pair_kl_stats_at(int k) { return 0 + k * kMemberStats; }
};

struct MixtureUncertainty {
  static constexpr const char* kName = "mixture_uncertainty";
  enum { kLogits, kScale, kPrior, kMemberScale, kWeights, kGate };
  enum { kPrediction = kFirstOutput, kConfidence, kEntropy, kTotal, kAleatoric, kEpistemic, kStrength,
      kVacuity, kProbs };
  static constexpr int kOptions = 3, kFixedMembers = 0;
  static constexpr int kRowStats = 3, kMemberStats = 6;
  static constexpr bool kDifferentiable = true;
  UQ_FN static int uncertainty_stats_at() { return 0; }
  UQ_FN static int head_stats_at(int k) { return 3 + k * kMemberStats; }
  UQ_FN static int head_uncertainty_at(int k) { return 7 + k * kMemberStats; }
};

struct SigmoidDecomposition {
  static constexpr const char* kName = "sigmoid_decomposition";
  enum { kLogits, kTemperature, kWeights };
  enum { kTotal = kFirstOutput, kAleatoric, kEpistemic, kProbs };
  static constexpr int kOptions = 1, kFixedMembers = 0;
  static constexpr int kRowStats = 0, kMemberStats = 0;
  static constexpr bool kDifferentiable = true;
};

struct SigmoidEntropy {
  static constexpr const char* kName = "sigmoid_entropy";
  enum { kLogits, kTemperature };
  enum { kEntropy = kFirstOutput };
  static constexpr int kOptions = 0, kFixedMembers = 0;
  static constexpr int kRowStats = 0, kMemberStats = 0;
  static constexpr bool kDifferentiable = true;
};

struct SigmoidStreamingUpdate {
  static constexpr const char* kName = "sigmoid_streaming_update";
  enum { kLogits, kTemperature, kWeightRatio, kDither, kProbs, kComplement, kAleatoric, kEpistemic };
  enum { kNewProbs = kFirstOutput, kNewComplement, kNewAleatoric, kNewEpistemic };
  static constexpr int kOptions = 1, kFixedMembers = 0;
  static constexpr int kRowStats = 0, kMemberStats = 0;
  static constexpr bool kDifferentiable = false;
};

struct SoftEvidentialLoss {
  static constexpr const char* kName = "soft_evidential_loss";
  enum { kLogits, kScale, kPrior, kGate, kTarget, kKlWeight, kClassWeight };
  enum { kLoss = kFirstOutput };
  static constexpr int kOptions = 8, kFixedMembers = 0;
  static constexpr int kRowStats = 10, kMemberStats = 0;
  static constexpr bool kDifferentiable = true;
  UQ_FN static int soft_evidential_stats_at() { return 0; }
  UQ_FN static int label_stats_at() { return 7; }
};

struct SoftMixtureLoss {
  static constexpr const char* kName = "soft_mixture_loss";
  enum { kLogits, kScale, kPrior, kMemberScale, kWeights, kGate, kTarget, kKlWeight };
  enum { kLoss = kFirstOutput };
  static constexpr int kOptions = 7, kFixedMembers = 0;
  static constexpr int kRowStats = 6, kMemberStats = 5;
  static constexpr bool kDifferentiable = true;
  UQ_FN static int soft_mixture_stats_at() { return 0; }
  UQ_FN static int label_stats_at() { return 3; }
  UQ_FN static int soft_head_stats_at(int k) { return 6 + k * kMemberStats; }
  UQ_FN static int soft_head_baseline_at(int k) { return 10 + k * kMemberStats; }
};

struct StreamingUpdate {
  static constexpr const char* kName = "streaming_update";
  enum { kLogits, kTemperature, kWeightRatio, kDither, kProbs, kAleatoric, kEpistemic };
  enum { kNewProbs = kFirstOutput, kNewAleatoric, kNewEpistemic };
  static constexpr int kOptions = 1, kFixedMembers = 1;
  static constexpr int kRowStats = 0, kMemberStats = 0;
  static constexpr bool kDifferentiable = false;
};

struct TokenScores {
  static constexpr const char* kName = "token_scores";
  enum { kLogits, kTemperature, kTarget };
  enum { kLogProb = kFirstOutput, kEntropy, kLogsumexp, kVarentropy, kMeanLogit, kRowMax, kLogSum };
  static constexpr int kOptions = 1, kFixedMembers = 0;
  static constexpr int kRowStats = 5, kMemberStats = 0;
  static constexpr bool kDifferentiable = true;
  UQ_FN static int softmax_stats_at() { return 0; }
  UQ_FN static int target_stats_at() { return 3; }
};

struct UncertaintyDecomposition {
  static constexpr const char* kName = "uncertainty_decomposition";
  enum { kLogits, kTemperature, kWeights };
  enum { kTotal = kFirstOutput, kAleatoric, kEpistemic, kProbs };
  static constexpr int kOptions = 1, kFixedMembers = 0;
  static constexpr int kRowStats = 0, kMemberStats = 6;
  static constexpr bool kDifferentiable = true;
  UQ_FN static int member_stats_at(int k) { return 0 + k * kMemberStats; }
};

}  // namespace declared

}  // namespace uq
