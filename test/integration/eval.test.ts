import { readFileSync } from "node:fs";
import { join } from "node:path";
import { expect, it } from "vitest";
import { type DiversityOptions, diversity, type Evaluation, evaluate } from "../../src/index.ts";
import { loadTokenizer } from "../../src/model/tokenizer/tokenizer.ts";
import { SMALL_EMBEDDER } from "../../src/scoring/settings.ts";
import { setUpMockServer } from "../clients/openai/mock-server.ts";
import { createBenchmarkDirectory, judgeScript } from "../eval/benchmarks.ts";
import { writeTinyTokenizer } from "../model/tiny-tokenizer.ts";
import { createTemporaryDirectory, writeTinyModel } from "../tiny-model.ts";

const [model, embedder] = ["HuggingFaceTB/SmolLM2-135M-Instruct", "sentence-transformers/all-MiniLM-L6-v2"];
const [path, output] = [await createBenchmarkDirectory(), await createTemporaryDirectory()];
// The prompts are the same in three of the benchmarks, so they share their drafts.
const common = { model, embedder, path, output, samples: 2, limit: 2, temperature: 0.7, topP: 0.8, maxTokens: 12 };

it("Emb matches sentence-transformers", async () => {
  const { answers, emb } = JSON.parse(readFileSync(new URL("../eval/reference.json", import.meta.url), "utf8")).emb;
  const { metrics } = await diversity({ texts: [{ prompt: "any", answers }], embedder: SMALL_EMBEDDER });
  expect(metrics.emb.value).toBeCloseTo(emb, 1);
});

/** Samples vary by CPU, so the metrics are compared with those of the stored texts. */
async function expectDiversityOfSamples({ name, metrics }: Evaluation, equivalence?: DiversityOptions["equivalence"]) {
  const again = await diversity({ texts: join(output, "eval", name, "samples.jsonl"), embedder, equivalence });
  expect(again.answers).toBe(4);
  for (const key of ["emb", "ead", "words"]) expect(metrics[key].value, key).toBeCloseTo(again.metrics[key].value, 3);
  return again.metrics;
}

it.each([
  ["writing-bench", "score", 6.5],
  ["arena-hard", "winRate", 75],
] as const)("%s runs with a local model writing", async (benchmark, metric, value) => {
  const judge = (await setUpMockServer(judgeScript)).settings();
  const result = await evaluate({ ...common, benchmark, judge });
  expect(result.metrics[metric].value).toBe(value);
  expect(result.counts).toMatchObject({ drafts: 4, failedJudgments: 0 });
  await expectDiversityOfSamples(result);
});

it("creative-writing runs with a local model writing", async () => {
  // A piece needs 500 characters. This model's layers add nothing, and its one likely token is a long word.
  const word = "la".repeat(32);
  const directory = await createTemporaryDirectory();
  await writeTinyTokenizer(directory, { words: [word] });
  const [id] = (await loadTokenizer(directory)).encode(word);
  function edit(name: string, data: Float32Array, [, width]: number[]) {
    data.fill(name.includes("_proj") ? 0 : 1);
    if (name.includes("embed_tokens")) data.fill(2, id * width, (id + 1) * width);
  }
  const wordy = await writeTinyModel({ words: [word], edit });
  const judge = (await setUpMockServer(judgeScript)).settings();
  const { metrics, counts } = await evaluate({ ...common, benchmark: "creative-writing", model: wordy, judge });
  expect(metrics.score.value).toBe(70);
  expect(counts).toMatchObject({ judgments: 6, failedJudgments: 0 });
});

it("novelty-bench runs with a local model writing", async () => {
  const equivalence = { type: "embedding", model: embedder, threshold: 0.999 } as const;
  const result = await evaluate({ ...common, benchmark: "novelty-bench", equivalence });
  expect(result.metrics.distinct.value).toBe((await expectDiversityOfSamples(result, equivalence)).classes.value);
  expect(result.caveats.join()).toContain("not by the benchmark's classifier");
});
