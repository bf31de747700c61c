// A model that names its own device.
import { readFileSync } from "node:fs";
import { join } from "node:path";
import { afterEach, beforeEach, describe, expect, onTestFinished, test, vi } from "vitest";
import { createProgram } from "../../src/cli/program.ts";
import { openTorchBackend } from "../../src/engine/local/backends/torch/open-backend.ts";
import { openBackend } from "../../src/engine/local/open-backend.ts";
import { dryRun, embed, equivalent, evaluate, filterData, score, writeAll } from "../../src/index.ts";
import { loadConfig } from "../../src/pipeline/config/load.ts";
import { ModelRegistry } from "../../src/registry/model-registry.ts";
import { omitDevices } from "../../src/scoring/settings.ts";
import { createTestDirectory } from "../model/scratch.ts";
import { getFixturePath } from "../scoring/helpers.ts";
import { createTinyConfig, getTinyRun, getTinyTask } from "../tiny-task.ts";

vi.mock("../../src/engine/local/backends/torch/open-backend.ts", { spy: true });

const MISSING_DEVICE = "cuda:99";
const NOT_FOUND = `Device ${MISSING_DEVICE} was not found`;
const BERT = getFixturePath("bert");
const prompt = { instruction: "write a poem" };

/** Substitutes ggml's CPU for every libtorch device, so that a second engine needs neither a GPU nor libtorch. */
function mockTorchDevices() {
  vi.mocked(openTorchBackend).mockImplementation(() => openBackend({ device: "cpu", threads: 1 }, {}));
}

function createRegistry(local) {
  const registry = new ModelRegistry({ local: { threads: 1, ...local } });
  onTestFinished(() => registry.close());
  return registry;
}

afterEach(() => vi.mocked(openTorchBackend).mockReset());

describe("engines", () => {
  beforeEach(mockTorchDevices);

  test.each([
    [{ device: "cuda" }, "cuda:0", true],
    [{ device: "cuda" }, "cuda:1", false],
    [{ device: "cuda" }, "cpu", false],
    [{ device: "auto" }, "cpu", true],
    [{ device: "cpu" }, "auto", true],
    [{ device: "auto", backend: "torch" }, "cpu", true],
    [{ device: "cpu", backend: "ggml" }, "cuda:1", false],
  ])("with local %j, %s is the primary device: %s", async (local, device, expected) => {
    const registry = createRegistry(local);
    expect(await registry.isPrimaryDevice(device)).toBe(expected);
    expect((await registry.getLocalEngine(device)) === (await registry.getLocalEngine())).toBe(expected);
    expect(await new ModelRegistry(registry.options, registry).getLocalEngine(device)).toBe(
      await registry.getLocalEngine(device),
    );
  });

  test.each([
    [undefined, []],
    ["torch", [undefined]],
  ])("a model on cpu beside cuda follows local.backend=%s", async (backend, expectedGpuIndices) => {
    await createRegistry({ device: "cuda", backend }).getLocalEngine("cpu");
    expect(vi.mocked(openTorchBackend).mock.calls.map(([gpuIndex]) => gpuIndex)).toEqual(expectedGpuIndices);
  });

  test("local.memory limits the primary engine alone", async () => {
    const { model } = await getTinyTask();
    const registry = createRegistry({ device: "cpu", memory: 0.001 });
    await expect(registry.openChat(model)).rejects.toThrow("This needs about");
    expect((await registry.openChat({ model, device: "cuda:1" })).name).toBe(model);
  });

  test("an embedder loads once for each device", async () => {
    const registry = createRegistry({ device: "cpu" });
    const primary = await registry.openEmbedder(BERT);
    expect(await registry.openEmbedder({ model: BERT, device: "cpu" })).toBe(primary);
    const secondary = await registry.openEmbedder({ model: BERT, device: "cuda:1" });
    expect(secondary).not.toBe(primary);
    expect(await secondary.embed(["rain"])).toEqual(await primary.embed(["rain"]));
  });

  test("the memory plan counts only models on the policy's device", async () => {
    const { model } = await getTinyTask();
    async function getWeightBytes(scorerDevice, embedderDevice) {
      const reward = { semanticWeight: 0.5, embedder: { model: BERT, device: embedderDevice } };
      const quality = { type: "fluency", model, device: scorerDevice };
      const config = await createTinyConfig({ device: "cuda", quality, rl: { reward } });
      return (await dryRun({ config })).memory.parts.weights;
    }
    const policyBytes = await getWeightBytes("cuda:1", "cpu");
    expect(await getWeightBytes("cuda:0", "cpu")).toBe(2 * policyBytes);
    expect(await getWeightBytes("cuda:1", "cuda:0")).toBeGreaterThan(policyBytes);
  });
});

describe("a missing device is reported", () => {
  const device = MISSING_DEVICE;
  const testEquivalence = (equivalence) => equivalent({ prompt, pairs: [], equivalence });

  test.each([
    ["an embedder", () => embed({ texts: [], embedder: { model: BERT, device } })],
    ["a scorer", (model) => score({ items: [], quality: { type: "fluency", model, device } })],
    ["a judge", (model) => testEquivalence({ type: "judge", model: { model, device } })],
    [
      "the classifier",
      () =>
        testEquivalence({
          type: "classifier",
          model: getFixturePath("deberta"),
          tokenizer: getFixturePath("deberta"),
          device,
        }),
    ],
  ])("for %s", async (_, call) => {
    await expect(call((await getTinyTask()).model)).rejects.toThrow(NOT_FOUND);
  });

  test.each([
    ["write", ({ model }) => ["write", "a poem", "-m", model]],
    ["eval", ({ model, prompts }) => ["eval", prompts, "-m", model, "--no-embedder", "-o", createTestDirectory({})]],
    ["diversity", ({ data }) => ["diversity", data, "--embedder", BERT]],
    [
      "data build",
      ({ model }) => {
        const directory = createTestDirectory({
          "rows.jsonl": JSON.stringify({ ...prompt, answer: "the sea is cold" }),
        });
        return ["data", "build", join(directory, "rows.jsonl"), "--teacher", model, "-o", createTestDirectory({})];
      },
    ],
    [
      "data filter",
      ({ model, prompts }) => [
        "data",
        "filter",
        prompts,
        "quality.type=fluency",
        "--model",
        model,
        "-o",
        createTestDirectory({}),
      ],
    ],
  ])("for dpwriter %s --device", async (_, createArguments) => {
    const args = [...createArguments(await getTinyTask()), "--device", device];
    await expect(createProgram().parseAsync(args, { from: "user" })).rejects.toThrow(NOT_FOUND);
  });

  test("and the studio rejects an invalid --device before it starts", async () => {
    const parsing = createProgram().parseAsync(["studio", "--port", "0", "--device", "gpu"], { from: "user" });
    await expect(parsing).rejects.toThrow("--device: expected auto, cpu, cuda, cuda:N");
  });
});

describe("a device is not part of a stored identity", () => {
  const local = { device: "cpu", threads: 1 };
  const moveModel = (model, device) => (device ? { model, device } : model);
  beforeEach(mockTorchDevices);

  test("omitDevices leaves a server's settings unchanged", () => {
    const server = { url: "http://localhost:8000", extraBody: { device: "fast" } };
    const parts = [
      { type: "fluency", device: "cpu" },
      { type: "judge", model: { model: "a/b", device: "cpu" } },
      server,
    ];
    expect(omitDevices(parts)).toEqual([{ type: "fluency" }, { type: "judge", model: "a/b" }, server]);
  });

  test("of an evaluation", async () => {
    const [{ model, prompts }, run, output] = [await getTinyTask(), await getTinyRun(), createTestDirectory({})];
    async function runEvaluation(device) {
      const result = await evaluate({
        ...{ benchmark: "custom", prompts, limit: 1, samples: 2, maxTokens: 96, output, local },
        model: moveModel(run, device),
        embedder: moveModel(BERT, device),
        quality: { type: "fluency", model, device },
      });
      return { result, cache: readFileSync(join(output, "eval/cache.jsonl"), "utf8") };
    }
    const expected = await runEvaluation(undefined);
    expect(Object.keys(expected.result.metrics)).toEqual(expect.arrayContaining(["emb", "score"]));
    expect(await runEvaluation("cuda:1")).toEqual(expected);
  });

  test("of the prompt filter's scores", async () => {
    const [{ prompts }, model, output] = [await getTinyTask(), await getTinyRun(), createTestDirectory({})];
    const runFilter = (device) => {
      const settings = { data: { filter: { prompts, samples: 1 } }, quality: { type: "fluency", device } };
      return filterData({ model, config: { output, device: "cpu", local: { threads: 1 }, ...settings } });
    };
    const expected = await runFilter(undefined);
    expect(await runFilter("cuda:1")).toEqual(expected);
    expect(openTorchBackend).not.toHaveBeenCalled();
  });

  test("of a file of drafts", async () => {
    const [{ prompts }, model, output] = [
      await getTinyTask(),
      await getTinyRun(),
      join(createTestDirectory({}), "drafts.jsonl"),
    ];
    const options = { prompts, model, output, local, n: 1, mode: "plain", maxTokens: 4 };
    const writeDrafts = (device) =>
      writeAll({ ...options, embedder: moveModel(BERT, device), rank: { type: "fluency", device } });
    expect(await writeDrafts(undefined)).toMatchObject({ written: 4 });
    expect(await writeDrafts("cuda:1")).toMatchObject({ written: 0, resumed: 4 });
  });
});

describe("config", () => {
  test("resolves a local model's path from its file", async () => {
    const directory = createTestDirectory({
      "a.yaml": "extends: laptop\nembedder: { model: ./encoder, device: cuda:1 }",
    });
    const { embedder } = await loadConfig(join(directory, "a.yaml"));
    expect(embedder).toEqual({ model: join(directory, "encoder"), device: "cuda:1" });
  });

  test.each([
    [["embedder=a/b", "embedder.device=cuda:1"], { model: "a/b", device: "cuda:1" }],
    [["embedder.url=http://localhost:1", "embedder={ model: a/b, device: cpu }"], { model: "a/b", device: "cpu" }],
    [["embedder={ model: a/b, device: cpu }", "embedder.url=http://localhost:1"], { url: "http://localhost:1" }],
  ])("merges %j", async (overrides, expected) => {
    expect((await loadConfig("laptop", overrides)).embedder).toMatchObject(expected);
  });

  test.each([
    ["{ model: a/b, device: gpu }", /embedder\.device: expected auto/],
    ["{ device: cpu }", /embedder\.model is required$/],
    ["{ model: a/b }", /embedder\.url: expected an address/],
    ["{ url: http://localhost:1, device: cpu }", /embedder\.device is not a setting; expected url/],
  ])("rejects the embedder %s", async (value, expected) => {
    await expect(loadConfig("laptop", ["embedder=null", `embedder=${value}`])).rejects.toThrow(expected);
  });
});
