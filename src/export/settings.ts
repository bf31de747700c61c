import type { StoredType } from "../engine/local/backends/ggml/weight-math.ts";
import type { QuantizationReport } from "./quantization.ts";

export const EXPORT_FORMATS = ["peft", "merged", "gguf"] as const;
export type ExportFormat = (typeof EXPORT_FORMATS)[number];

/** The first is the default. A merged export is f32 by default, as bf16 can round a small update away. */
export const EXPORT_TYPES: Record<ExportFormat, readonly StoredType[]> = {
  peft: ["f32"],
  merged: ["f32", "f16", "bf16"],
  gguf: ["f16", "q8_0", "q4_0", "bf16", "f32"],
};

export function describeQuantization({ error, change, kept = 1 }: QuantizationReport): string {
  if (error === 0) return "Nothing was lost to rounding.";
  const formatPercent = (fraction: number): string => `${Number((100 * fraction).toPrecision(3))}%`;
  const rounding = `Rounding changed the weights by ${formatPercent(error)}`;
  if (!change) return `${rounding}.`;
  const conclusion =
    error > change ? "The rounding outweighs the training" : `${formatPercent(Math.min(kept, 1))} of that is kept`;
  return `${rounding}, and training by ${formatPercent(change)}. ${conclusion}.`;
}
