// How other tools mark a row, a message or a part of one as excluded from the loss.
import { type Fields, isRecord } from "./rows.ts";

/** OpenAI's `weight`, ms-swift's `loss` and `loss_scale`, Axolotl's `train` and `training`, and their like. */
const LOSS_KEYS = [
  ...["weight", "loss_weight", "loss", "loss_scale", "loss_mask", "step_loss_mask"],
  ...["train", "training", "trainable", "label"],
];
/** Axolotl's lists of `{ begin_offset, end_offset, train }`. */
const SPAN_KEYS = ["train_detail", "training_detail"];

/** A CSV file has booleans and numbers as text. */
export function isFalse(value: unknown): boolean {
  return value === false || (typeof value === "string" && value.trim().toLowerCase() === "false");
}

export function equalsNumber(value: unknown, expected: number): boolean {
  return ["number", "bigint", "string"].includes(typeof value) && Number(`${value}`.trim() || Number.NaN) === expected;
}

/** Whether any span of a message or part is excluded. A response is trained in full or not at all. */
export function isMasked(fields: Fields): boolean {
  if (fields.masked === true) return true;
  if (LOSS_KEYS.some((key) => isFalse(fields[key]) || equalsNumber(fields[key], 0))) return true;
  return SPAN_KEYS.some((key) => hasMaskedSpan(fields[key]));
}

export function hasMaskedSpan(spans: unknown): boolean {
  return Array.isArray(spans) && spans.some((span) => isRecord(span) && isMasked(span));
}
