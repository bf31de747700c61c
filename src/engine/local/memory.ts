// The parts of a memory plan that are the same on every back end.
import { freemem } from "node:os";
import { LimitError } from "../../util/errors.ts";
import { sum } from "../../util/numbers.ts";
import type { TensorSpec, WeightLayout, Workload } from "./backend.ts";
import { listLinearLayers, listWeightSpecs } from "./model.ts";

export type WeightFormat = Pick<Workload, "layout" | "precision" | "quantize">;

export const BYTES_PER_VALUE = { f32: 4, i32: 4, f16: 2, bf16: 2, q8_0: 34 / 32, q4_0: 18 / 32 };
/** Node, the tokenizer, and graph objects that are not yet garbage-collected. */
export const PROGRAM_BYTES = 350e6;

function countElements({ shape }: Pick<TensorSpec, "shape">): number {
  return shape.reduce((product, size) => product * size);
}

export function computeWeightBytes(
  { layout, precision, quantize }: WeightFormat,
  specs = listWeightSpecs(layout, precision, quantize),
): number {
  return sum(specs.map((spec) => countElements(spec) * BYTES_PER_VALUE[spec.type]));
}

export function countParameters(layout: WeightLayout): number {
  return sum(listWeightSpecs(layout, "f32").map(countElements));
}

/** The size of the master weights, the gradients, AdamW's two moments and the reference model. */
export function computeTrainingBytes(workload: Workload): number {
  const { layout, tuning, reference } = workload;
  if (!tuning) return 0;
  if (tuning.mode === "full") {
    return 16 * countParameters(layout) + (reference ? computeWeightBytes(workload) : 0);
  }
  const targetLinears = listLinearLayers(layout.config).filter(({ name }) =>
    tuning.targets.some((target) => name.endsWith(target)),
  );
  return (
    (reference ? 20 : 16) * layout.config.layerCount * tuning.rank * sum(targetLinears.flatMap(({ shape }) => shape))
  );
}

/** The maximum resident size that this process could reach, within its container's limit. */
export function getAvailableHostBytes(): number {
  const availableBytes = (process.availableMemory() || freemem()) + process.memoryUsage.rss();
  return Math.min(availableBytes, process.constrainedMemory() || Number.POSITIVE_INFINITY);
}

export function createTooLargeError(
  { tuning, quantize }: Workload,
  budgetBytes: number,
  requiredBytes: number,
): LimitError {
  const remedies = [
    tuning?.mode === "full" ? "set tuning.mode=lora" : quantize !== "q4" && "set local.quantize=q4",
    "lower limits.responseTokens",
    "use a smaller model",
    tuning && "train on a cluster with engine=tinker",
  ];
  const formatGigabytes = (bytes: number): string => `${(bytes / 1e9).toFixed(1)} GB`;
  const shortage = `This needs about ${formatGigabytes(requiredBytes)} of memory, and ${formatGigabytes(budgetBytes)} is available`;
  return new LimitError(`${shortage}. You could ${remedies.filter(Boolean).join(", or ")}`);
}
