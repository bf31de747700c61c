import { mkdirSync, writeFileSync } from "node:fs";
import { dirname, join } from "node:path";
import { onTestFinished } from "vitest";
import { startStudio } from "../../src/studio/server.ts";
import { createTemporaryDirectory } from "../tiny-model.ts";

export function writeFixture(path: string, content: unknown) {
  mkdirSync(dirname(path), { recursive: true });
  writeFileSync(path, typeof content === "string" ? content : JSON.stringify(content));
}

/** A studio on a new, empty runs directory, with a client that has its token. */
export async function openStudio(options = {}) {
  const runs = join(await createTemporaryDirectory(), "runs");
  const studio = await startStudio({ runs, port: 0, local: { device: "cpu", threads: 1 }, ...options });
  onTestFinished(studio.close);
  const { origin, hash } = new URL(studio.url);
  const headers = { authorization: `Bearer ${hash.slice("#token=".length)}` };
  const send = (path: string, body?: object, signal?: AbortSignal) =>
    fetch(`${origin}/api/${path}`, { method: body ? "POST" : "GET", headers, body: JSON.stringify(body), signal });
  const json = async (path: string, body?: object) => (await send(path, body)).json();
  return { ...studio, runs, origin, headers, send, json };
}

/** Writes the files of a run with synthetic metrics and one evaluation. */
export function writeRunFixture(directory: string, steps: number) {
  writeFixture(join(directory, "run.json"), { version: 1, model: "base", pinned: "base", date: "2026-01-01" });
  const otherMetrics = Object.fromEntries(Array.from({ length: 16 }, (_, i) => [`other_${i}`, Math.PI / (i + 1)]));
  const rows = Array.from({ length: steps }, (_, i) => {
    const step = i + 1;
    const wave = Math.sin(i) / 50 + i / steps;
    const chartedMetrics = { quality: 10 + wave, ead: wave, kl: wave / 9, well_formed: 1, step_time: 2 + wave };
    return `${JSON.stringify({ step, ...chartedMetrics, "completions/mean_length": 90 + wave, ...otherMetrics })}\n`;
  });
  writeFixture(join(directory, "rl/metrics.jsonl"), rows.join(""));
  writeFixture(join(directory, "eval/cache.jsonl"), "");
  writeFixture(join(directory, "eval/stories/result.json"), {
    ...{ version: 1, name: "stories", benchmark: "custom", model: "base", setup: {}, breakdown: {}, failures: {} },
    metrics: { ead: { value: 61.234, low: 58, high: 64.5 } },
    counts: { prompts: 20, drafts: 80, brokenDrafts: 1, cutDrafts: 0, judgments: 0, failedJudgments: 0 },
    ...{ caveats: [], perPrompt: [], examples: [] },
  });
}
