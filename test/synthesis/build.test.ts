import { existsSync, readFileSync, utimesSync } from "node:fs";
import { join } from "node:path";
import { expect, test } from "vitest";
import { DEFAULT_ASPECTS } from "../../src/method/aspects.ts";
import { estimateData } from "../../src/pipeline/data-jobs.ts";
import { ModelRegistry } from "../../src/registry/model-registry.ts";
import { createChatRequest, createTemporaryCachePath } from "../clients/openai/helpers.ts";
import { createChatEvents, createErrorResponse, setUpMockServer } from "../clients/openai/mock-server.ts";
import { formatJsonl, readAllExamples, writeTempFile } from "../data/helpers.ts";
import { expectError } from "../expect-error.ts";
import { writeTinyModel } from "../tiny-model.ts";
import {
  createBuilder,
  createStories,
  getCallType,
  readJsonlRows,
  respondAsTeacher,
  writeStoriesFile,
} from "./helpers.ts";

const PLAN = Object.fromEntries(DEFAULT_ASPECTS.map(({ tag }) => [tag, `The ${tag} of thing0`]));
const PLAN_ONLY = { format: { layout: "plan" } };

test("three calls turn a spreadsheet's row into a complete, readable example", async () => {
  const server = await setUpMockServer(respondAsTeacher);
  const { file, usage } = await createBuilder({ sources: writeStoriesFile(1), teacher: server.settings() })();
  expect(server.requests.map(getCallType)).toEqual(["reasoning", "plan", "revision"]);
  expect(server.requests[2].prompt).toContain("My reasoning on thing0.");
  expect(server.requests[2].prompt).toContain("Structure and logic: The struct of thing0");
  expect(await readAllExamples(file)).toEqual([
    {
      instruction: "Write about thing0.",
      plan: PLAN,
      reasoning: "My revision on thing0.",
      answer: "Once there was thing0.",
    },
  ]);
  expect(usage.calls).toBe(3);
});

test.each([
  ["plan+reasoning", { reasoning: "Mine." }, ["plan", "revision"]],
  ["plan+reasoning", { plan: PLAN }, ["reasoning", "revision"]],
  ["plan+reasoning", { plan: PLAN, reasoning: "Mine." }, []],
  ["plan", { reasoning: "Mine." }, ["plan"]],
  ["reasoning", {}, ["reasoning"]],
  ["answer", {}, []],
])("%s requests only the missing parts, as the dry run estimates (%#)", async (layout, existingParts, calls) => {
  const server = await setUpMockServer(respondAsTeacher);
  const sources = writeTempFile("rows.jsonl", formatJsonl([{ ...createStories(1)[0], ...existingParts }]));
  const build = createBuilder({ sources, teacher: server.settings() }, { format: { layout } });
  expect(await estimateData({ config: build.config })).toMatchObject({ rows: 1, calls: calls.length });
  expect(existsSync(build.config.output)).toBe(false);
  const [row] = readJsonlRows((await build()).file);
  expect(server.requests.map(getCallType)).toEqual(calls);
  expect(["plan" in row, "reasoning" in row]).toEqual([layout.startsWith("plan"), layout.endsWith("reasoning")]);
  expect((await estimateData({ config: build.config })).calls).toBe(0);
});

test("a Chinese row is annotated in Chinese, and an English response is rejected", async () => {
  const server = await setUpMockServer((request) =>
    request.index === 0 ? "I would begin with the rain." : respondAsTeacher(request),
  );
  const sources = writeTempFile("rows.jsonl", formatJsonl([{ prompt: "写一首关于雨的诗", answer: "雨落在窗前。" }]));
  const [row] = readJsonlRows((await createBuilder({ sources, teacher: server.settings() })()).file);
  expect(server.requests.map(getCallType)).toEqual(["reasoning", "reasoning", "plan", "revision"]);
  expect(row).toMatchObject({ reasoning: "我想先写雨声，再写归人。", plan: { goal: "写给游子" } });
});

test("a user's own aspect and prompt are used, and the rest of a plan is kept", async () => {
  const server = await setUpMockServer(respondAsTeacher);
  const sources = writeTempFile(
    "rows.jsonl",
    formatJsonl([{ prompt: "Use {answer} and $&.", answer: "Done.", plan: PLAN }]),
  );
  const aspects = [DEFAULT_ASPECTS[0], { tag: "twist", label: "Twist:", description: "the surprise" }];
  const templates = { plan: "{instruction}|{aspects}" };
  const build = createBuilder(
    { sources, teacher: server.settings(), templates },
    { format: { layout: "plan", aspects } },
  );
  expect(readJsonlRows((await build()).file)[0].plan).toEqual({ goal: PLAN.goal, twist: "The twist of it" });
  expect(server.requests[0].prompt).toBe('Use {answer} and $&.|"twist": Twist: the surprise');
  await expect(build(['data.templates.plan="{instruction} {story}"'])).rejects.toThrow(
    "{story} is not one of its slots",
  );
});

test("rate limits, server errors, dropped streams and invalid responses are retried", async () => {
  const failures = [
    createErrorResponse(429),
    createErrorResponse(500),
    { events: createChatEvents('{"goal": "Half').slice(0, 2), end: "drop" },
    "Here is a plan, in prose.",
    { events: createChatEvents(JSON.stringify(PLAN), "length") },
  ];
  const server = await setUpMockServer((request) => failures[request.index] ?? respondAsTeacher(request));
  const { file } = await createBuilder({ sources: writeStoriesFile(1), teacher: server.settings() }, PLAN_ONLY)();
  expect(readJsonlRows(file)[0].plan).toEqual(PLAN);
  expect(server.requests.map(({ body }) => body.max_tokens)).toEqual([2048, 2048, 2048, 2048, 2048, 4096]);
});

test("every dropped row is listed with its reason, and only failed requests are retried", async () => {
  let isServerDown = true;
  const server = await setUpMockServer((request) => {
    if (request.prompt.includes("thing1")) return JSON.stringify({ ...PLAN, lang: "" });
    return request.prompt.includes("thing2") && isServerDown ? createErrorResponse(500) : respondAsTeacher(request);
  });
  const rows = createStories(4);
  const sources = writeTempFile("rows.jsonl", `${formatJsonl([...rows, rows[0], { prompt: "Unanswered" }])}{broken\n`);
  const exclude = writeTempFile("eval.txt", rows[3].prompt);
  const build = createBuilder({ sources, exclude, teacher: server.settings({ retries: 0 }) }, PLAN_ONLY);
  const droppedRows = readJsonlRows((await build()).setAsideFile);
  expect(droppedRows.map(({ line, cause }) => `${line} ${cause}`)).toEqual([
    "2 rejected",
    "3 unanswered",
    "4 evaluation",
    "5 copies",
    "6 unusable",
    "7 unusable",
  ]);
  expect(droppedRows[0].reason).toBe(`the teacher's plan has no text for "lang" (attempts: 3)`);
  isServerDown = false;
  expect(await build()).toMatchObject({ rows: 2, usage: { calls: 1 }, setAside: { rejected: 1, unanswered: 0 } });
});

test("a rate-limited build that is aborted after 60 of 100 calls resumes with the other 40", async () => {
  const controller = new AbortController();
  let responseCount = 0;
  const server = await setUpMockServer((request) => {
    if (request.index % 7 === 3) return createErrorResponse(429);
    if (responseCount === 60 && !controller.signal.aborted) {
      controller.abort(new Error("Stopped"));
      return { end: "stall", events: [] };
    }
    responseCount++;
    return respondAsTeacher(request);
  });
  const build = createBuilder(
    { sources: writeStoriesFile(100), teacher: server.settings({ concurrency: 1 }) },
    PLAN_ONLY,
  );
  await expect(build([], { signal: controller.signal })).rejects.toThrow("Stopped");
  expect(existsSync(join(build.config.output, "data/cold-start.jsonl"))).toBe(false);
  const { file, usage } = await build();
  expect([usage.calls, usage.cachedCalls, responseCount]).toEqual([40, 60, 100]);
  expect(readJsonlRows(file).map(({ instruction }) => instruction)).toEqual(
    createStories(100).map(({ prompt }) => prompt),
  );
});

test("a larger sample requests only its new rows, and a finished build needs no teacher", async () => {
  const server = await setUpMockServer(respondAsTeacher);
  const path = writeStoriesFile(60);
  const formatSampleOverride = (rows: number) => `data.sources=${JSON.stringify([{ path, sample: rows }])}`;
  const build = createBuilder({ teacher: server.settings() }, PLAN_ONLY);
  const smallSample = readJsonlRows((await build([formatSampleOverride(5)])).file);
  const { file, usage } = await build([formatSampleOverride(12)]);
  expect(readJsonlRows(file)).toEqual(expect.arrayContaining(smallSample));
  expect(usage).toMatchObject({ calls: 7, cachedCalls: 5 });
  const before = readFileSync(file, "utf8");
  expect(await build([formatSampleOverride(12), "data.teacher=null"])).toMatchObject({ rows: 12, usage: { calls: 0 } });
  await expectError(build([formatSampleOverride(13), "data.teacher=null"]), "ERR_INVALID_SETTING", "data.teacher");
  expect(readFileSync(file, "utf8")).toBe(before);
  expect(readJsonlRows((await build([formatSampleOverride(5), "seed=1"])).file)).not.toEqual(smallSample);
});

test("the build stops early if every row is rejected", async () => {
  const server = await setUpMockServer(() => "No plan.");
  const build = createBuilder(
    { sources: writeStoriesFile(200), teacher: server.settings({ concurrency: 1 }), attempts: 1 },
    PLAN_ONLY,
  );
  await expect(build()).rejects.toThrow(/Stopped without a usable row.*is not a JSON object/);
  expect(server.requests.length).toBeLessThan(60);
});

test("a missing second source is detected before any call", async () => {
  const server = await setUpMockServer(respondAsTeacher);
  const build = createBuilder({ sources: [writeStoriesFile(3), "missing.csv"], teacher: server.settings() });
  await expectError(build(), "ERR_NOT_FOUND", "missing.csv");
  expect(server.requests).toEqual([]);
});

test("two models share one cache file without key collisions", async () => {
  const server = await setUpMockServer(({ body, prompt }) => `${body.model} said ${prompt}`);
  const cache = createTemporaryCachePath();
  const requests = ["一", "two", "three"].flatMap((text) => ["a", "b"].map((model) => [model, text]));
  async function askAll() {
    await using registry = new ModelRegistry({ cache });
    return await Promise.all(
      requests.map(async ([model, text]) =>
        (await registry.openChat(server.settings({ model }))).ask(createChatRequest(text)),
      ),
    );
  }
  const expected = requests.map(([model, text]) => ({ value: `${model} said ${text}` }));
  expect([await askAll(), await askAll()]).toEqual([expected, expected]);
  expect(server.requests).toHaveLength(6);
});

test("a local teacher's cached responses are not reused after its weights change", async () => {
  const directory = await writeTinyModel();
  const cache = createTemporaryCachePath();
  async function countCalls() {
    await using registry = new ModelRegistry({ cache, local: { device: "cpu", threads: 1 } });
    const chat = await registry.openChat(directory);
    await chat.ask(createChatRequest("hello", { maxTokens: 2 }));
    return chat.getUsage().calls;
  }
  expect([await countCalls(), await countCalls()]).toEqual([1, 0]);
  utimesSync(join(directory, "model.safetensors"), 1, 1);
  expect(await countCalls()).toBe(1);
});
