import { copyFile, readFile, rm, stat, truncate, writeFile } from "node:fs/promises";
import { join } from "node:path";
import { beforeAll, describe, expect, test } from "vitest";
import { OPTIMIZER_FILE, WEIGHTS_FILE } from "../../../src/engine/local/checkpoint.ts";
import { openLocalEngine } from "../../../src/engine/local/engine.ts";
import { MODEL_WEIGHTS_FILE } from "../../../src/model/safetensors/tensors.ts";
import { expectError } from "../../expect-error.ts";
import {
  BACKEND,
  createDirectory,
  createSequence,
  createTinyFiles,
  DEVICE,
  type Files,
  FULL,
  LORA,
  openTestEngine,
  openTestPolicy,
  rewriteTensors,
  STEP,
  saveToTemporaryDirectory,
} from "./helpers.ts";

const REQUEST = { prefix: [1, 2, 3], seeds: [1], maxTokens: 2, stops: [], temperature: 1 };
const BATCH = [createSequence([1, 2], [3, 4])];
const REWARD = { architectures: ["LlamaForSequenceClassification"], num_labels: 1 };

let files: Files;
beforeAll(async () => {
  files = await createTinyFiles();
});

/** Discards an unexpected result, because printing a model would exhaust the memory. */
const expectRejection = (job: Promise<unknown>, code: string, ...values: string[]) =>
  expectError(
    job.then(() => "accepted"),
    code,
    ...values,
  );

/** The reader of a damaged file chooses the code, so this checks only the class and the message. */
const expectFileError = (job: Promise<unknown>, message: string) =>
  expect(job.then(() => "accepted")).rejects.toMatchObject({
    name: "InputError",
    message: expect.stringContaining(message),
  });

const truncateToHalf = async (file: string) => truncate(file, Math.floor((await stat(file)).size / 2));

describe("model files", () => {
  test("the error names a truncated file", async () => {
    const modelFiles = await createTinyFiles();
    await truncateToHalf(join(modelFiles.directory, MODEL_WEIGHTS_FILE));
    await expectFileError(openTestPolicy(modelFiles), join(modelFiles.directory, MODEL_WEIGHTS_FILE));
  });

  test.each([
    [{}, { hidden_size: 128 }],
    [{}, { hidden_size: 2 ** 40 }],
    [{}, { num_hidden_layers: 1 }],
    [{}, { num_hidden_layers: 1000 }],
    [{}, { num_key_value_heads: 2 }],
    [{}, { vocab_size: 200 }],
    [{}, { tie_word_embeddings: false }],
    [{}, { model_type: "qwen3" }],
    [{ model_type: "qwen3" }, { model_type: "llama" }],
    [{ model_type: "qwen2" }, { model_type: "llama" }],
  ])("the error names weights of %j that have a config.json of %j", async (config, overrides) => {
    const modelFiles = await createTinyFiles({ config });
    const path = join(modelFiles.directory, "config.json");
    await writeFile(path, JSON.stringify({ ...JSON.parse(await readFile(path, "utf8")), ...overrides }));
    await expectFileError(openTestPolicy(modelFiles), join(modelFiles.directory, MODEL_WEIGHTS_FILE));
    // Without limits, the engine first reads the shapes to plan its memory.
    const engine = await openLocalEngine({ device: DEVICE, backend: BACKEND, precision: "auto" });
    await expectFileError(engine.openSampler(modelFiles), join(modelFiles.directory, MODEL_WEIGHTS_FILE));
  });

  test("a reward model does not write, and a language model does not score", async () => {
    const reward = await createTinyFiles({ config: REWARD });
    await expectRejection(openTestPolicy(reward), "ERR_INVALID_SETTING", reward.directory, "reward model");
    await expectRejection(
      (await openTestEngine()).openFrozen(files, "score"),
      "ERR_INVALID_SETTING",
      files.directory,
      "language model",
    );
  });

  describe.each([{}, { precision: "bf16" }, { precision: "f16" }, { quantize: "q8" }, { quantize: "q4" }] as const)(
    "%j",
    (setup) => {
      test.each(["0.self_attn.k_proj", "1.mlp.down_proj", "0.input_layernorm", "embed_tokens"])(
        "a NaN in %s gives no result",
        async (part) => {
          const modelFiles = await createTinyFiles({
            edit: (name, data) => name.includes(part) && data.fill(Number.NaN, 5, 6),
          });
          const sampled = openTestPolicy(modelFiles, {}, setup).then((policy) => policy.sample([REQUEST]));
          await expect(sampled).rejects.toThrow("not finite");
          const scored = openTestPolicy(modelFiles, {}, setup).then((policy) => policy.logprobs(BATCH));
          expect((await scored.catch(() => [[]]))[0].filter(Number.isFinite)).toHaveLength(0);
        },
      );
    },
  );
});

describe.each([LORA, FULL])("$mode checkpoints", (tuning) => {
  const createCheckpoint = async (modelFiles = files) =>
    saveToTemporaryDirectory(await openTestPolicy(modelFiles, { tuning }));

  test.each([WEIGHTS_FILE, OPTIMIZER_FILE])("the error names a truncated, missing or unrelated %s", async (name) => {
    const checkpoint = await createCheckpoint();
    const path = join(checkpoint, name);
    for (const damage of [truncateToHalf, rm, () => copyFile(join(files.directory, MODEL_WEIGHTS_FILE), path)]) {
      await damage(path);
      await expectFileError(openTestPolicy(files, { tuning, checkpoint, resume: true }), path);
    }
  });

  // An adapter may leave layers out.
  const fewerLayers = tuning === FULL ? [{ num_hidden_layers: 1 }] : [];
  test.each([{ hidden_size: 32 }, { num_hidden_layers: 3 }, ...fewerLayers, { tie_word_embeddings: false }])(
    "the error names a checkpoint of a model with %j",
    async (config) => {
      const checkpoint = await createCheckpoint(await createTinyFiles({ config }));
      await expectFileError(openTestPolicy(files, { tuning, checkpoint }), join(checkpoint, WEIGHTS_FILE));
    },
  );

  test("the error names a checkpoint with a NaN", async () => {
    const checkpoint = await createCheckpoint();
    await rewriteTensors(join(checkpoint, WEIGHTS_FILE), (tensors) =>
      tensors.map((t) => ({ ...t, data: t.data.with(0, Number.NaN) })),
    );
    await expectFileError(openTestPolicy(files, { tuning, checkpoint }), join(checkpoint, WEIGHTS_FILE));
  });

  test("the error names a checkpoint of the other tuning mode", async () => {
    const checkpoint = await createCheckpoint();
    await expectRejection(
      openTestPolicy(files, { tuning: tuning === LORA ? FULL : LORA, checkpoint }),
      "ERR_INVALID_SETTING",
      checkpoint,
    );
  });

  test("a closed policy rejects every call, though another policy still uses its base model", async () => {
    const engine = await openTestEngine();
    const policy = await openTestPolicy(files, { tuning }, { engine });
    await openTestPolicy(files, { tuning }, { engine });
    await policy.close();
    await expect(policy.sample([REQUEST])).rejects.toThrow("closed");
    await expect(policy.logprobs(BATCH)).rejects.toThrow("closed");
    await expect(policy.backward(BATCH, () => 1)).rejects.toThrow("closed");
    await expect(policy.step(STEP)).rejects.toThrow("closed");
    await expect(policy.save(createDirectory())).rejects.toThrow("closed");
  });
});

describe("arguments", () => {
  test.each([
    [{ prefix: [] }, "ERR_LIMIT_EXCEEDED", "prefix"],
    [{ prefix: [261] }, "ERR_INVALID_INPUT", "261 is"],
    [{ prefix: [-1] }, "ERR_INVALID_INPUT", "-1"],
    [{ prefix: [1.5] }, "ERR_INVALID_INPUT", "1.5"],
    [{ prefix: Array(4096).fill(1) }, "ERR_LIMIT_EXCEEDED", "4096"],
    [{ maxTokens: 0 }, "ERR_INVALID_SETTING", "maxTokens"],
    [{ maxTokens: Number.NaN }, "ERR_INVALID_SETTING", "maxTokens"],
    [{ temperature: -1 }, "ERR_INVALID_SETTING", "temperature"],
    [{ topK: -1 }, "ERR_INVALID_SETTING", "topK"],
    [{ topK: 0.5 }, "ERR_INVALID_SETTING", "topK"],
    [{ topP: Number.NaN }, "ERR_INVALID_SETTING", "topP"],
    [{ minP: 2 }, "ERR_INVALID_SETTING", "minP"],
    [{ stopTexts: [""] }, "ERR_INVALID_SETTING", "stopTexts"],
  ])("request %# is rejected", async (overrides, code, value) => {
    await expectRejection((await openTestPolicy(files)).sample([{ ...REQUEST, ...overrides }]), code, value);
  });

  test.each([
    [{ trained: [0] }, "[0]"],
    [{ trained: [4] }, "[4]"],
    [{ trained: [2, 2] }, "[2,2]"],
    [{ trained: [1.5] }, "[1.5]"],
    [{ tokens: [1, 2, 3, 999] }, "999"],
  ])("a sequence with %j is rejected", async (overrides, value) => {
    const pass = (await openTestPolicy(files)).backward([{ ...BATCH[0], ...overrides }], () => 1);
    await expectRejection(pass, "ERR_INVALID_INPUT", value);
  });

  test.each([
    [{ trainedTokens: [5000] }, "ERR_INVALID_INPUT", "5000"],
    [{ tuning: { ...LORA, rank: -1 } }, "ERR_INVALID_SETTING", "tuning.rank"],
    [{ tuning: { ...LORA, targets: ["none"] } }, "ERR_INVALID_SETTING", "tuning.targets"],
  ])("a policy with %j is rejected", (spec, code, value) => expectRejection(openTestPolicy(files, spec), code, value));

  test("a step with a learning rate of NaN is rejected", async () => {
    const step = (await openTestPolicy(files)).step({ ...STEP, learningRate: Number.NaN });
    await expectRejection(step, "ERR_INVALID_SETTING", "learningRate", "NaN");
  });

  test("an empty sequence has no last hidden state", async () => {
    await using model = await (await openTestEngine()).openFrozen(files, "embed");
    await expectRejection(model.computeLastHiddenStates([[1], []]), "ERR_INVALID_INPUT", "empty");
  });

  test("empty inputs are not an error", async () => {
    const policy = await openTestPolicy(files);
    expect(await policy.sample([{ ...REQUEST, seeds: [] }])).toEqual([[]]);
    expect(await policy.logprobs([{ tokens: [], trained: [] }])).toEqual([new Float32Array()]);
    await policy.backward([], () => 1);
    expect((await policy.step({ ...STEP, divisor: 0 })).applied).toBe(false);
  });
});
