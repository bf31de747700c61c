// The public API, which docs/api.md describes.

export type { Usage } from "./clients/types.ts";
export { type DedupeOptions, type DroppedRow, dedupeRows } from "./data/dedupe/dedupe.ts";
export { type Inspection, type InspectOptions, inspectData } from "./data/inspect.ts";
export { type ReadOptions, readExamples, streamRecords, streamRows } from "./data/read.ts";
export type { ExampleRow, RecordRow, SkippedRow } from "./data/records/rows.ts";
export type { DataSourceInput } from "./data/records/source.ts";
export type {
  Continuation,
  Policy,
  SampleRequest,
  Sampler,
  Sequence,
  Step,
  StepResult,
  Trainer,
} from "./engine/types.ts";
export { type DiversityOptions, type DiversityResult, diversity } from "./eval/diversity.ts";
export { type EvaluateOptions, type EvaluateResult, evaluate } from "./eval/evaluate.ts";
export { type Evaluation, readEvaluations } from "./eval/harness/results.ts";
export { type ExportOptions, type ExportResult, exportModel } from "./export/export.ts";
export { type Aspect, DEFAULT_ASPECTS } from "./method/aspects.ts";
export {
  type Branching,
  branch,
  type Candidate,
  type Planner,
  type Proposal,
  type Round,
  type Selector,
} from "./method/branching.ts";
export type { Draft } from "./method/format.ts";
export { advantagesOf, type Group, type GroupReward, type Method, type Reward } from "./method/group.ts";
export type { Example, Message, Plan, Prompt } from "./method/prompt.ts";
export { diversityReward, type RewardSettings } from "./method/reward.ts";
export { ngramSelector } from "./method/selectors.ts";
export type { Estimate } from "./metrics/statistics.ts";
export type { Renderer } from "./model/chat/renderer.ts";
export { type CompareOptions, compare } from "./pipeline/compare/compare.ts";
export type { Comparison } from "./pipeline/compare/comparison.ts";
export { type ConfigSource, loadConfig } from "./pipeline/config/load.ts";
export type { Config, ConfigInput } from "./pipeline/config/schema.ts";
export { buildData, type DataJobOptions, estimateData, type FilterOptions, filterData } from "./pipeline/data-jobs.ts";
export { type Diagnosis, type DoctorOptions, doctor } from "./pipeline/doctor.ts";
export { type DryRun, dryRun } from "./pipeline/dry-run.ts";
export type { EvaluationSummary } from "./pipeline/eval-stage.ts";
export { openPolicy, type PolicyOptions } from "./pipeline/open-policy.ts";
export { type RunOptions, type RunResult, rl, run, sft } from "./pipeline/run.ts";
export {
  type EmbedderOptions,
  type EmbedOptions,
  type EquivalentOptions,
  embed,
  equivalent,
  openEmbedder,
  openScorer,
  type ScoreOptions,
  type ScorerOptions,
  score,
} from "./registry/jobs.ts";
export type { ScoreFunction } from "./registry/scorers.ts";
export type { ModelJobOptions } from "./registry/types.ts";
export type { Trace } from "./rollout/generator.ts";
export { type Metrics, readMetrics } from "./run/metrics.ts";
export type { Answered, Embedder, Scorer } from "./scoring/types.ts";
export type { BuildResult } from "./synthesis/build.ts";
export type { TeacherEstimate } from "./synthesis/estimate.ts";
export type { FilterResult } from "./synthesis/filter.ts";
export type { CheckResult } from "./train/held-out-comparison.ts";
export { sftUpdate } from "./train/sft.ts";
export { grpoUpdate, type UpdateResult, type UpdateSettings } from "./train/update.ts";
export { InputError } from "./util/errors.ts";
export type { JobOptions, ProgressEvent } from "./util/progress.ts";
export type { WriteRequest, WriteResult, WrittenDraft } from "./write/request.ts";
export { openWriter, type WriteOptions, type Writer, type WriterOptions, write } from "./write/write.ts";
export { type WriteAllOptions, type WriteAllResult, writeAll } from "./write/write-all.ts";
