import { readdirSync, readFileSync, writeFileSync } from "node:fs";
import { dirname, join } from "node:path";
import { readMetrics } from "../../src/run/metrics.ts";
import { getRolloutPath } from "../../src/run/rollout-log.ts";
import { createTinyConfig, getTinyRun } from "../tiny-task.ts";

/** RL alone, from the shared cold start. */
export const createRlConfig = async (rl = {}, overrides = {}) =>
  createTinyConfig({ model: await getTinyRun(), sft: undefined, rl, ...overrides });

export const readStageMetrics = ({ output }, stage = "rl") => readMetrics(join(output, stage));

export const readGroups = ({ output }, step = 1) =>
  readFileSync(getRolloutPath(join(output, "rl"), step), "utf8")
    .trim()
    .split("\n")
    .map((line) => JSON.parse(line));

export const listCheckpointNames = ({ output }, stage = "rl") =>
  readdirSync(join(output, stage)).filter((name) => name.startsWith("step-"));

/** A stage's metrics (without timings), rollouts and checkpoint digests. */
export async function readStageOutcome(config, stage = "rl") {
  const rows = (await readStageMetrics(config, stage)).map(({ step_time, ...row }) => row);
  const last = join(config.output, stage, listCheckpointNames(config, stage).at(-1));
  const files = ["weights", "optimizer"].map((name) => readFileSync(join(last, `${name}.safetensors`)));
  const digests = await Promise.all(files.map((bytes) => crypto.subtle.digest("SHA-256", bytes)));
  const groups = stage === "rl" ? rows.map(({ step }) => readGroups(config, step)) : [];
  return { rows, groups, digests: digests.map((digest) => Buffer.from(digest).toString("hex")) };
}

/** Job options that abort once `task` has completed `step`. */
export function createAbortAtStep(task: "Cold start" | "RL", step: number) {
  const controller = new AbortController();
  const onProgress = (event) => event.task === task && event.done === step && controller.abort(new Error("Stopped"));
  return { signal: controller.signal, onProgress };
}

export function collectWarnings() {
  const warnings: string[] = [];
  return { warnings, onProgress: (event) => event.type === "warning" && warnings.push(event.message) };
}

/** Writes a file next to the run directory, and returns its path. */
export function writeSiblingFile({ output }, name: string, text: string) {
  writeFileSync(join(dirname(output), name), text);
  return join(dirname(output), name);
}
