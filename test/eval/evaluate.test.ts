import { createHash } from "node:crypto";
import { readFile } from "node:fs/promises";
import { join } from "node:path";
import { expect, it, onTestFinished, vi } from "vitest";
import { locateFile } from "../../src/eval/benchmarks/repository.ts";
import { EvaluationReport } from "../../src/eval/harness/report.ts";
import { compare, diversity, type EvaluateOptions, evaluate, readEvaluations, run } from "../../src/index.ts";
import {
  createEmbeddingResponse,
  createErrorResponse,
  type MockHandler,
  setUpMockServer,
} from "../clients/openai/mock-server.ts";
import { expectError } from "../expect-error.ts";
import { createTemporaryDirectory } from "../tiny-model.ts";
import { createTinyConfig, getTinyRun, getTinyTask } from "../tiny-task.ts";
import { createBenchmarkDirectory, createDirectoryWith, judgeScript, toJsonLines } from "./benchmarks.ts";

const path = await createBenchmarkDirectory();
const storyScript: MockHandler = ({ body }) => `<think>secret</think>good <script> ${body.seed} ${"x".repeat(500)}`;

async function startServers(write = storyScript, script: MockHandler = judgeScript, name = "writer") {
  const writer = await setUpMockServer(write);
  const judge = await setUpMockServer(script);
  const output = await createTemporaryDirectory();
  const options = {
    path,
    output,
    model: writer.settings({ model: name }),
    judge: judge.settings(),
    samples: 2,
    embedder: false as const,
  };
  return { writer, judge, output, options };
}

it("WritingBench judges each criterion, resumes, and reads back what it wrote", async () => {
  const { writer, judge, output, options } = await startServers();
  const embedder = await setUpMockServer(({ body }) =>
    createEmbeddingResponse(body.input.map((_: string, i: number) => [1 - i, i])),
  );
  const settings = { ...options, benchmark: "writing-bench", embedder: embedder.settings() } as const;
  const result = await evaluate(settings);
  expect(result.metrics).toMatchObject({ score: { value: 6.5 }, emb: { value: 100 } });
  expect(result.caveats.join()).toMatch(/covers 2 prompts.*The judge is mock/);
  const judgePrompts = judge.requests.map(({ prompt }) => prompt).join("\n");
  expect(judgePrompts).toContain(
    String.raw`{x} {'name': "Reader's ease", '1-2': 'poor\nindeed'}|Describe a {response} garden.|good`,
  );
  expect(judgePrompts).not.toContain("secret");

  expect(await evaluate(settings)).toEqual(result);
  // One request to the embedder is the truncation probe.
  expect([writer, judge, embedder].map(({ requests }) => requests.length)).toEqual([4, 4, 3]);
  expect(await readEvaluations(output)).toEqual([{ ...result, output: undefined }]);
  const stored = await evaluate({ benchmark: "writing-bench", from: join(output, "eval/writing-bench/scores.jsonl") });
  expect([stored.metrics.score.value, stored.output]).toEqual([6.5, undefined]);
});

it("a different result of the same name archives the previous result and its files", async () => {
  const { output, options } = await startServers();
  const readResultFile = (name: string) => readFile(join(output, "eval/writing-bench", name), "utf8");
  for (const _ of [1, 2]) await evaluate({ ...options, benchmark: "writing-bench" });
  await expect(readResultFile("earlier-1/result.json")).rejects.toThrow("ENOENT");
  const names = ["result.json", "responses.jsonl", "scores.jsonl"];
  const before = await Promise.all(names.map(readResultFile));
  await evaluate({ benchmark: "writing-bench", from: join(output, "eval/writing-bench/scores.jsonl"), output });
  expect(await Promise.all(names.map((name) => readResultFile(`earlier-1/${name}`)))).toEqual(before);
  expect(await readResultFile("scores.jsonl")).toBe(before[2]);
});

it("explains how to disable an embedder that fails to load", async () => {
  const { options, output } = await startServers();
  const evaluation = evaluate({ ...options, benchmark: "writing-bench", embedder: output });
  await expect(evaluation).rejects.toMatchObject({
    name: "InputError",
    message: expect.stringContaining("--no-embedder"),
  });
});

it("adds a caveat when the model rejects some prompts", async () => {
  const { options } = await startServers((request) =>
    /garden/.test(request.prompt) ? createErrorResponse(400, "too long") : storyScript(request),
  );
  const { caveats } = await evaluate({ ...options, benchmark: "writing-bench" });
  expect(caveats.join()).toContain("could not be asked");
});

it("diversity distinguishes prompts by their system messages, and counts no empty answer", async () => {
  const rows = ["Be brief.", "Be kind."].map((system) => ({ system, prompt: "Write.", answers: ["a b", "c d", " "] }));
  const file = join(await createDirectoryWith({ "rows.jsonl": toJsonLines(rows) }), "rows.jsonl");
  expect(await diversity({ texts: file })).toMatchObject({ prompts: 2, answers: 4, metrics: { words: { value: 2 } } });
  const misnamed = diversity({ texts: { path: file, columns: { instruction: "task" } } });
  await expectError(misnamed, "ERR_INVALID_FORMAT", '"task"');
});

it("a row's id is never judged as its prompt", async () => {
  const { options, output } = await startServers();
  const from = join(
    await createDirectoryWith({ "rows.jsonl": toJsonLines([{ id: "q7", answers: ["a", "b"] }]) }),
    "rows.jsonl",
  );
  await expectError(evaluate({ benchmark: "custom", from, judge: options.judge, output }), "ERR_INVALID_FORMAT", "q7");
});

it("Arena-Hard judges both orders, and a strong verdict counts three times", async () => {
  const { judge, output, options } = await startServers();
  const { metrics } = await evaluate({ ...options, benchmark: "arena-hard" });
  expect(metrics).toMatchObject({ winRate: { value: 75 }, controlledWinRate: { value: expect.closeTo(75, 3) } });
  expect(judge.requests[0].body.messages[0]).toEqual({ role: "system", content: 'Say "who".\n' });
  const from = ["answers", "judgments"].map((name) => join(output, `eval/arena-hard/${name}.jsonl`));
  const stored = await evaluate({ benchmark: "arena-hard", path, from });
  expect([stored.metrics.winRate, stored.metrics.controlledWinRate]).toEqual([
    metrics.winRate,
    metrics.controlledWinRate,
  ]);
});

it("Arena-Hard drops a question with one failed game", async () => {
  const { options } = await startServers(storyScript, (request) =>
    /harbour.\|BASE/.test(request.prompt) ? "Hm." : judgeScript(request),
  );
  const { counts, perPrompt } = await evaluate({ ...options, benchmark: "arena-hard" });
  expect(counts).toMatchObject({ judgments: 4, failedJudgments: 1 });
  expect(perPrompt.map(({ values }) => values.winRate)).toEqual([undefined, 75]);
});

it("Creative Writing scores and rates, and runs are compared in a report", async () => {
  const weak = await startServers(
    ({ prompt }) => (/garden. Dusk/.test(prompt) ? "short" : "y".repeat(500)),
    judgeScript,
    "weak",
  );
  const first = await evaluate({ ...weak.options, benchmark: "creative-writing" });
  expect(first.metrics.score.value).toBe(70);
  expect(first.caveats.join()).toContain("1 of 6 pieces");
  expect(weak.judge.requests[0].prompt).toMatch(/<SEED>\|y+\|- Vivid\n- Dull\|Dull$/);
  const from = join(weak.output, "eval/creative-writing/creative_bench_runs.json");
  expect((await evaluate({ benchmark: "creative-writing", path, from })).metrics.score).toEqual(first.metrics.score);

  const strong = await startServers();
  const second = await evaluate({
    ...strong.options,
    benchmark: "creative-writing",
    opponents: [weak.output],
    samples: 3,
  });
  expect(second.perPrompt[0].matches).toEqual(Array(2).fill({ a: "writer", b: "weak", margin: 6 }));
  expect(second.caveats.join()).toContain("raw scale");

  const report = join(strong.output, "report.html");
  const [{ rows, warnings }] = (await compare({ runs: [weak.output, strong.output], report })).benchmarks;
  expect(rows[1].differences.rating.value).toBeCloseTo(2 * (second.metrics.rating.value - 1200));
  expect(warnings.join()).toContain("differ in samples");
  const page = await readFile(report, "utf8");
  expect(page).toContain("good &#60;script&#62;");
  expect(page).not.toMatch(/<script|NaN|undefined/);
});

it("NoveltyBench scores a file, and prefers its partition to its count", async () => {
  const rows = [
    { id: 1, prompt: "Name a pet.", generations: ["Cat", "cat", "Dog"] },
    { id: 2, prompt: "Name a fruit.", generations: ["a", "b", "c"], partition: [0, 0, 0], distinct: 0 },
  ];
  const output = await createDirectoryWith({
    "rows.jsonl": toJsonLines(rows),
    "score.mjs": "export default () => -5.9",
  });
  const quality = { type: "module", path: join(output, "score.mjs") } as const;
  const { metrics, caveats } = await evaluate({
    benchmark: "novelty-bench",
    from: join(output, "rows.jsonl"),
    quality,
    output,
  });
  expect(metrics.distinct.value).toBe(1.5);
  expect(metrics.utility.value).toBeCloseTo((4 * 1.64 + 4) / 2.44 / 2);
  expect(caveats.join()).toContain("thresholds");
});

it("NoveltyBench computes utility from a file's partition_scores", async () => {
  const rows = [{ id: 1, partition: [0, 0, 1], partition_scores: [10, 5] }];
  const from = join(await createDirectoryWith({ "rows.jsonl": toJsonLines(rows) }), "rows.jsonl");
  expect((await evaluate({ benchmark: "novelty-bench", from })).metrics.utility.value).toBeCloseTo(13.2 / 2.44);
});

it("a judgment that fails is retried, then counted, and is never a score", async () => {
  const replies = { alpha: "3 flaws. **Score: 8**", beta: "Score: 85", gamma: "I cannot rate this" };
  const judge = await setUpMockServer(
    ({ prompt }) => Object.entries(replies).find(([word]) => prompt.includes(word))?.[1] ?? "",
  );
  const output = await createDirectoryWith({
    "rows.jsonl": toJsonLines([{ prompt: "Write.", answers: Object.keys(replies) }]),
  });
  const result = await evaluate({
    benchmark: "custom",
    from: join(output, "rows.jsonl"),
    judge: judge.settings(),
    output,
  });
  expect(result.metrics.score.value).toBe(8);
  expect(result.counts).toMatchObject({ judgments: 3, failedJudgments: 2 });
  expect(judge.requests).toHaveLength(1 + 3 + 3);
});

it.each<[EvaluateOptions, string]>([
  [{ benchmark: "arena-hard" }, "model"],
  [{ benchmark: "arena-hard", model: "m" }, "judge"],
  [{ benchmark: "novelty-bench", model: "m", rubric: "x" }, "rubric"],
])("rejects the settings %j", (options, settingName) =>
  expectError(evaluate(options), "ERR_INVALID_SETTING", settingName),
);

it.each<[EvaluateOptions, string]>([
  [{ benchmark: "novelty-bench", model: "m", name: "../x" }, "name"],
  [{ benchmark: "novelty-bench", from: join(path, "data/curated.jsonl") }, "curated.jsonl:1: expected generations"],
])("rejects %j, which does not match its schema", async (options, message) => {
  await expect(evaluate(options)).rejects.toMatchObject({
    name: "InputError",
    message: expect.stringContaining(message),
  });
});

it("downloads a pinned file once, and rejects a response with another hash", async () => {
  const server = await setUpMockServer(({ index }) => ({ raw: [index === 0 ? "a proxy's page" : "right"] }));
  vi.stubEnv("DPWRITER_GITHUB_RAW", server.url).stubEnv("XDG_CACHE_HOME", await createTemporaryDirectory());
  onTestFinished(() => void vi.unstubAllEnvs());
  const hash = createHash("sha1").update("blob 5\0right").digest("hex");
  const context = { settings: {}, report: new EvaluationReport(), signal: new AbortController().signal };
  const locateTestFile = () =>
    locateFile(context, { name: "o/r", commit: "abc", files: { one: ["d/f.txt", hash] } }, "one");
  await expect(locateTestFile()).rejects.toThrow("not the pinned file");
  for (const _ of [1, 2]) expect(await readFile(await locateTestFile(), "utf8")).toBe("right");
  expect(server.requests.map(({ path }) => path)).toEqual(Array(2).fill("/v1/o/r/abc/d/f.txt"));
});

it("is the last stage of a run, and scores answers without their plans", async () => {
  const output = join(await createTemporaryDirectory(), "run");
  const stage = {
    benchmark: "custom",
    prompts: (await getTinyTask()).prompts,
    limit: 2,
    samples: 4,
    maxTokens: 200,
    embedder: false,
  };
  const rl = { ...(await createTinyConfig()).rl, steps: 1 };
  const config = await createTinyConfig({ model: await getTinyRun(), output, sft: undefined, rl, eval: [stage] });
  const { evaluations } = await run({ config });
  const [stored] = await readEvaluations(output);
  expect(evaluations?.[0].metrics).toEqual(stored.metrics);
  expect(stored.counts).toMatchObject({ drafts: 8, judgments: 8, failedJudgments: 0 });
  expect(stored.examples[0].answers.join()).toMatch(/^[^<]+$/);
});
