import { createHash } from "node:crypto";
import { readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { afterAll, expect, test, vi } from "vitest";
import { locateFile } from "../../src/eval/benchmarks/repository.ts";
import { evaluate } from "../../src/eval/evaluate.ts";
import { readEvaluations } from "../../src/eval/harness/results.ts";
import { setUpMockServer, startMockServer } from "../clients/openai/mock-server.ts";
import { createBenchmarkDirectory, judgeScript } from "../eval/benchmarks.ts";
import { createTestDirectory } from "../model/scratch.ts";
import { createTemporaryDirectory } from "../tiny-model.ts";
import { expectResultOrInputError } from "./damage.ts";

const path = await createBenchmarkDirectory();
const output = await createTemporaryDirectory();
const server = await startMockServer((request) =>
  request.body.model === "writer" ? "rain ".repeat(120) : judgeScript(request),
);
afterAll(server.close);
const [model, judge] = ["writer", "mock"].map((name) => server.settings({ model: name }));

/** Errors about a row or a template name its id or slot, and errors about the benchmark's files name their relative path. */
const EXPECTED_MESSAGES = /no question with the id|has no slot|needs a judge|choose one with --model|\.(py|yaml): /;

test.each([
  ["writing-bench", "scores.jsonl"],
  ["creative-writing", "creative_bench_runs.json"],
  ["arena-hard", "judgments.jsonl"],
  ["novelty-bench", "scores.jsonl"],
] as const)("%s scores a damaged %s, or names it", async (benchmark, name) => {
  const judgeOptions = benchmark === "novelty-bench" ? { equivalence: { type: "judge", model: judge } } : { judge };
  await evaluate({ benchmark, path, output, model, samples: 1, ...judgeOptions });
  const directory = join(output, "eval", benchmark);
  await expectResultOrInputError(
    directory,
    name,
    25,
    () => evaluate({ benchmark, path, from: join(directory, name) }),
    EXPECTED_MESSAGES,
  );
  await expectResultOrInputError(directory, "result.json", 10, () => readEvaluations(output));
});

test.each([
  ["writing-bench", "prompt.py"],
  ["writing-bench", "benchmark_query/benchmark_all.jsonl"],
  ["creative-writing", "data/creative_writing_prompts_v3.json"],
  ["arena-hard", "config/arena-hard-v2.0.yaml"],
  ["arena-hard", "utils/judge_utils.py"],
  ["arena-hard", "data/arena-hard-v2.0/model_answer/gemini-2.0-flash-001.jsonl"],
] as const)("%s runs with a damaged %s, or names it", (benchmark, name) => {
  const runEvaluation = () =>
    evaluate({ benchmark, path, output: createTestDirectory(), model, judge, samples: 1, limit: 1 });
  return expectResultOrInputError(path, name, 6, runEvaluation, EXPECTED_MESSAGES);
});

test("a damaged download of a benchmark's file is fetched again", async () => {
  const mirror = await setUpMockServer(() => ({ raw: ["right"] }));
  vi.stubEnv("DPWRITER_GITHUB_RAW", mirror.url).stubEnv("DPWRITER_CACHE", createTestDirectory());
  const files = { one: ["f.txt", createHash("sha1").update("blob 5\0right").digest("hex")] } as const;
  const context = { settings: {}, signal: new AbortController().signal };
  const locateTestFile = () => locateFile(context, { name: "o/r", commit: "abc", files }, "one");
  writeFileSync(await locateTestFile(), "rig");
  expect(readFileSync(await locateTestFile(), "utf8")).toBe("right");
});
