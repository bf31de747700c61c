import { cpSync, rmSync } from "node:fs";
import { join } from "node:path";
import { describe, expect, test } from "vitest";
import { openChatServer } from "../../src/clients/openai/chat.ts";
import { identifyServedWeights } from "../../src/clients/openai/weights-probe.ts";
import { compare, evaluate, exportModel, filterData, run, writeAll } from "../../src/index.ts";
import { ModelRegistry } from "../../src/registry/model-registry.ts";
import { identifyLocalModel } from "../../src/registry/weights-identity.ts";
import { createChatRequest, createTemporaryCachePath } from "../clients/openai/helpers.ts";
import {
  createChatEvents,
  createEmbeddingResponse,
  createErrorResponse,
  createProbeResponse,
  setUpMockServer,
} from "../clients/openai/mock-server.ts";
import { createTestDirectory, expectInputError } from "../model/scratch.ts";
import { copyReleasedRuns } from "../run/released-runs.ts";
import { openStudio } from "../studio/helpers.ts";
import { createBuilder, respondAsTeacher, writeStoriesFile } from "../synthesis/helpers.ts";
import { createTinyConfig, getTinyRun, getTinyTask } from "../tiny-task.ts";
import { createRlConfig } from "../train/helpers.ts";
import { createSftConfig, local, readText, writeModelWithFixedMtime } from "./helpers.ts";

const QUICK_RL = { steps: 1, promptsPerStep: 1, groupSize: 2, method: "grpo" };

const createPromptsFile = () =>
  join(createTestDirectory({ "prompts.txt": "Write a poem.\nWrite a song.\n" }), "prompts.txt");

/** A server whose replies have `state.weights` words. Only the probe's log-probability depends on the weights. */
async function startServer({ isRepeatable = true, ownedBy = "test" } = {}) {
  const state = { weights: 1, requestLimit: Number.POSITIVE_INFINITY };
  let probeCount = 0;
  const server = await setUpMockServer(
    ({ index }) => (index < state.requestLimit ? "word ".repeat(state.weights) : createErrorResponse(401)),
    {
      ownedBy,
      onProbe: () => (isRepeatable ? createProbeResponse(state.weights) : createProbeResponse(1, `${probeCount++}`)),
    },
  );
  return { ...server, state };
}

describe("a served model under evaluation", () => {
  function createEvaluator(server) {
    const model = server.settings({ concurrency: 1 });
    const options = {
      model,
      prompts: createPromptsFile(),
      output: createTestDirectory(),
      samples: 2,
      embedder: false,
    } as const;
    return async () => (await evaluate({ ...options, benchmark: "custom" })).metrics.words.value;
  }

  test("is asked again for other weights, and not for weights that it had before", async () => {
    const server = await startServer();
    const getWordCount = createEvaluator(server);
    for (const [weights, expectedRequestCount] of [
      [1, 4],
      [1, 4],
      [2, 8],
      [1, 8],
    ]) {
      server.state.weights = weights;
      expect([await getWordCount(), server.requests.length]).toEqual([weights, expectedRequestCount]);
    }
  });

  test("whose weights cannot be verified is asked again once an evaluation has finished", async () => {
    const server = await startServer({ isRepeatable: false });
    const getWordCount = createEvaluator(server);
    expect(await getWordCount()).toBe(1);
    server.state.weights = 2;
    expect(await getWordCount()).toBe(2);
  });

  test("that returns no log-probabilities is asked again, although the probe's text is the same", async () => {
    let answer = "one";
    const server = await setUpMockServer(() => answer, { onProbe: () => ({ events: createChatEvents("Once") }) });
    const getWordCount = createEvaluator(server);
    expect(await getWordCount()).toBe(1);
    answer = "two words";
    expect(await getWordCount()).toBe(2);
  });

  test.each([true, false])("resumes after an interruption (isRepeatable: %s)", async (isRepeatable) => {
    const server = await startServer({ isRepeatable });
    const getWordCount = createEvaluator(server);
    server.state.requestLimit = 3;
    await expect(getWordCount()).rejects.toThrow("401");
    server.state.requestLimit = Number.POSITIVE_INFINITY;
    await getWordCount();
    expect(server.requests).toHaveLength(4 + 1);
  });

  test("does not resume with other weights", async () => {
    const server = await startServer();
    const getWordCount = createEvaluator(server);
    server.state.requestLimit = 3;
    await expect(getWordCount()).rejects.toThrow("401");
    Object.assign(server.state, { weights: 2, requestLimit: Number.POSITIVE_INFINITY });
    expect(await getWordCount()).toBe(2);
  });

  test("gives no figures while its server is down", async () => {
    const server = await startServer();
    const getWordCount = createEvaluator({ settings: () => server.settings({ model: "mock" }) });
    await getWordCount();
    await server.close();
    await expect(getWordCount()).rejects.toThrow(server.url);
  });
});

describe("a teacher's or judge's cached replies", () => {
  const ask = async (settings, cache) => {
    await using registry = new ModelRegistry({ cache, local });
    const chat = await registry.openChat(settings);
    const { value } = await chat.ask(createChatRequest("hello", { maxTokens: 4, seed: 1 }));
    return { text: value, callCount: chat.getUsage().calls };
  };

  test("follow a server's weights, and need no server", async () => {
    const [server, cache] = [await startServer(), createTemporaryCachePath()];
    const settings = server.settings({ model: "mock" });
    await ask(settings, cache);
    server.state.weights = 2;
    expect(await ask(settings, cache)).toEqual({ text: "word word ", callCount: 1 });
    await server.close();
    expect(await ask(settings, cache)).toEqual({ text: "word word ", callCount: 0 });
  });

  test("are kept for a server that never repeats a reply", async () => {
    const [server, cache] = [await startServer({ isRepeatable: false }), createTemporaryCachePath()];
    await ask(server.settings(), cache);
    expect((await ask(server.settings(), cache)).callCount).toBe(0);
  });

  test("that were stored with no weights id belong to the first weights that are seen", async () => {
    const [server, cache] = [await startServer(), createTemporaryCachePath()];
    const chat = await openChatServer(server.settings(), { cache });
    await chat.ask(createChatRequest("hello", { maxTokens: 4, seed: 1 })).finally(chat.close);
    expect((await ask(server.settings(), cache)).callCount).toBe(0);
    server.state.weights = 2;
    expect((await ask(server.settings(), cache)).callCount).toBe(1);
  });

  test("follow a local model's content, not its file times", async () => {
    const [model, cache] = [createTestDirectory(), createTemporaryCachePath()];
    const callCounts = [];
    for (const seed of [1, 1, 2])
      callCounts.push((await ask(await writeModelWithFixedMtime(model, seed), cache)).callCount);
    expect(callCounts).toEqual([1, 0, 1]);
  });
});

test.each([
  ["chat", "llamacpp"],
  ["chat", "library"],
  ["embedder", "test"],
  ["reward", "vllm"],
] as const)("the id of a %s server owned by %s changes with its weights", async (role, ownedBy) => {
  const server = await startServer({ ownedBy });
  const first = await identifyServedWeights(server.settings(), role, []);
  expect(first).toEqual({ status: "verified", id: expect.any(String) });
  expect(await identifyServedWeights(server.settings(), role, [first.id])).toEqual(first);
  server.state.weights = 1.0001;
  expect((await identifyServedWeights(server.settings(), role, [first.id])).id).not.toBe(first.id);
});

test("noise in a server's log-probabilities is no change of weights, and other text is", async () => {
  let [logprob, text] = [1, "Once"];
  const server = await setUpMockServer(() => "", { onProbe: () => createProbeResponse(logprob++, text) });
  const { id } = await identifyServedWeights(server.settings(), "chat", []);
  expect(await identifyServedWeights(server.settings(), "chat", [id])).toEqual({ status: "unverified", id });
  text = "Twice";
  expect((await identifyServedWeights(server.settings(), "chat", [id])).id).not.toBe(id);
});

test("a finished build is repeated for a teacher that has other weights", async () => {
  let weights = 1;
  const server = await setUpMockServer((request) => respondAsTeacher(request).replace("My", `Model ${weights}:`), {
    onProbe: () => createProbeResponse(weights),
  });
  const build = createBuilder({ sources: writeStoriesFile(1), teacher: server.settings() });
  await build();
  expect((await build()).usage.calls).toBe(0);
  weights = 2;
  expect(readText((await build()).file)).toContain("Model 2:");
});

test("Emb follows a served embedder's weights", async () => {
  let vectors = [
    [1, 0],
    [0, 1],
  ];
  const server = await setUpMockServer(() => createEmbeddingResponse(vectors), {
    onProbe: () => createProbeResponse(vectors[1][0]),
  });
  const output = createTestDirectory({ "rows.jsonl": { prompt: "Write.", answers: ["a b", "c d"] } });
  const options = {
    benchmark: "custom",
    from: join(output, "rows.jsonl"),
    embedder: server.settings(),
    output,
  } as const;
  expect((await evaluate(options)).metrics.emb.value).toBeCloseTo(100);
  vectors = [
    [1, 0],
    [1, 0],
  ];
  expect((await evaluate(options)).metrics.emb.value).toBeCloseTo(0);
});

test.each(["model", "scorer"])("an evaluation follows the content of its local %s", async (replaced) => {
  const paths = {
    model: await writeModelWithFixedMtime(createTestDirectory(), 1),
    scorer: await writeModelWithFixedMtime(createTestDirectory(), 1),
  };
  const quality = { type: "fluency", model: paths.scorer } as const;
  const options = { model: paths.model, quality, prompts: createPromptsFile(), samples: 2, maxTokens: 8, local };
  const getScore = async (output) =>
    (await evaluate({ ...options, benchmark: "custom", embedder: false, output })).metrics.score.value;
  const output = createTestDirectory();
  const firstScore = await getScore(output);
  await writeModelWithFixedMtime(paths[replaced], 2);
  const expected = await getScore(createTestDirectory());
  expect(expected).not.toBeCloseTo(firstScore, 3);
  expect(await getScore(output)).toBeCloseTo(expected, 4);
});

test("the filter's scores follow the scorer's weights", async () => {
  const scorer = await writeModelWithFixedMtime(createTestDirectory(), 1);
  const data = { filter: { prompts: (await getTinyTask()).prompts, samples: 1 } };
  const config = await createTinyConfig({
    model: await getTinyRun(),
    sft: undefined,
    data,
    quality: { type: "fluency", model: scorer },
  });
  const { meanScore } = await filterData({ config });
  await writeModelWithFixedMtime(scorer, 2);
  expect((await filterData({ config })).meanScore).not.toBeCloseTo(meanScore, 3);
});

test("RL does not resume with a scorer that has other weights", async () => {
  const scorer = await writeModelWithFixedMtime(createTestDirectory(), 1);
  const config = await createRlConfig(QUICK_RL, { quality: { type: "fluency", model: scorer } });
  await run({ config });
  await writeModelWithFixedMtime(scorer, 2);
  await expectInputError(run({ config, overrides: ["rl.steps=2"] }), "digest of the scorer's weights");
});

test("the check samples again after RL is repeated up to the same step", async () => {
  const config = await createRlConfig(QUICK_RL, { check: { prompts: (await getTinyTask()).prompts, samples: 2 } });
  const getSampledTasks = async (overrides = []) => {
    const tasks = new Set<string>();
    await run({ config, overrides, onProgress: ({ task }) => task?.startsWith("Unseen") && tasks.add(task) });
    return [...tasks];
  };
  await getSampledTasks();
  expect(await getSampledTasks()).toEqual([]);
  rmSync(join(config.output, "rl"), { recursive: true });
  expect(await getSampledTasks(["rl.learningRate=0.01"])).toEqual(["Unseen prompts, after RL"]);
});

describe("writeAll", () => {
  const createOptions = (model) =>
    ({
      model,
      prompts: createPromptsFile(),
      output: join(createTestDirectory(), "drafts.jsonl"),
      mode: "plain",
      n: 1,
      maxTokens: 4,
      local,
    }) as const;

  test("refuses a file that a server's earlier weights wrote", async () => {
    const server = await startServer();
    const options = createOptions(server.settings());
    await writeAll(options);
    const expected = readText(options.output);
    expect((await writeAll(options)).resumed).toBe(2);
    server.state.weights = 2;
    await expectInputError(writeAll(options), "other weights");
    expect(readText(options.output)).toBe(expected);
  });

  test("refuses a file that a local model's earlier weights wrote", async () => {
    const options = createOptions(await writeModelWithFixedMtime(createTestDirectory(), 1));
    await writeAll(options);
    await writeModelWithFixedMtime(options.model, 2);
    await expectInputError(writeAll(options), "other weights");
  });
});

test("a GGUF file's id depends on its content alone", async () => {
  const root = copyReleasedRuns();
  const ids = [];
  for (const name of ["lora", "full"]) {
    const { output } = await exportModel({ model: join(root, name), format: "gguf", output: createTestDirectory() });
    cpSync(join(output, "model.gguf"), join(root, "model.gguf"));
    ids.push(await identifyLocalModel(join(root, "model.gguf"), {}));
    expect(await identifyLocalModel(join(output, "model.gguf"), {})).toBe(ids.at(-1));
  }
  expect(ids[0]).not.toBe(ids[1]);
});

test("the studio writes with the new weights of a run that was retrained under its name", async () => {
  const { runs, send } = await openStudio();
  const output = join(runs, "mine");
  const order = { model: "run:mine", prompt: "write", n: 1, temperature: 0, maxTokens: 64, unlike: [], compare: false };
  for (const tag of ["idea", "voice"]) {
    rmSync(output, { recursive: true, force: true });
    const data = join(
      createTestDirectory({ "data.jsonl": { instruction: "write", plan: { [tag]: "rain" }, answer: "rain" } }),
      "data.jsonl",
    );
    await run({
      config: await createSftConfig({ data }, { output, format: { layout: "plan", aspects: [{ tag, label: "" }] } }),
    });
    expect(await (await send("write", { ...order, pinned: {} })).text()).toContain(`"aspects":[{"tag":"${tag}"`);
  }
});

test("compare and the studio report an evaluation of a run's earlier weights", async () => {
  const { runs, json } = await openStudio();
  const { prompts } = await getTinyTask();
  const output = join(runs, "a");
  const config = await createSftConfig({}, { output });
  const settings = { model: output, benchmark: "custom", prompts, samples: 2, maxTokens: 4, embedder: false, local };
  async function getStaleMessages() {
    const { benchmarks } = await compare({ runs: [output] });
    const { tables } = await json("runs/a");
    return [...benchmarks[0].warnings, ...tables[0].notes].filter((message) => message.includes("other weights"));
  }

  await run({ config });
  await evaluate(settings);
  expect(await getStaleMessages()).toEqual([]);
  await run({ config, overrides: ["sft.steps=3"] });
  expect(await getStaleMessages()).toEqual(Array(2).fill(expect.stringContaining("sft/step-000002")));
  await evaluate(settings);
  expect(await getStaleMessages()).toEqual([]);
  // A checkpoint that was named is not expected to be the last.
  await evaluate({ ...settings, model: join(output, "sft/step-000002"), output });
  expect(await getStaleMessages()).toEqual([]);
});
