import { readdirSync, readFileSync, renameSync } from "node:fs";
import { join } from "node:path";
import { beforeAll, expect, test } from "vitest";
import { withCheckpoint } from "../../src/engine/local/checkpoint.ts";
import { exportModel } from "../../src/export/export.ts";
import { importPeft } from "../../src/model/peft/adapter.ts";
import { writeSafetensors } from "../../src/model/safetensors/tensors.ts";
import { openPolicy } from "../../src/pipeline/open-policy.ts";
import { run } from "../../src/pipeline/run.ts";
import { writeJson } from "../../src/util/files.ts";
import { range } from "../../src/util/numbers.ts";
import { createRandom, sampleGaussian } from "../../src/util/random.ts";
import { expectError } from "../expect-error.ts";
import { startMockHub } from "../model/hub/mock-hub.ts";
import { createTestDirectory, expectInputError } from "../model/scratch.ts";
import { createTemporaryDirectory } from "../tiny-model.ts";
import { createTinyConfig, getTinyTask } from "../tiny-task.ts";
import {
  computeMaxDifference,
  createOutputPath,
  FORMAT,
  local,
  readTensors,
  runModel,
  writeTinyBase,
  writeTinyCheckpoint,
} from "./helpers.ts";

const Q = "model.layers.1.self_attn.q_proj";
const ROWS = "model.embed_tokens.token_adapter.trainable_tokens_delta";
const TOKENS = range(20, 97);

let base: string;
beforeAll(async () => {
  base = await writeTinyBase();
});

function createRandomTensor(name, shape) {
  const random = createRandom(1, name);
  const data = new Float32Array(shape[0] * shape[1]).map(() => 0.1 * sampleGaussian(random));
  return { name: `base_model.model.${name}`, shape, data };
}
const [A, B] = [createRandomTensor(`${Q}.lora_A.weight`, [4, 64]), createRandomTensor(`${Q}.lora_B.weight`, [64, 4])];

async function writeAdapter(settings = {}, tensors = [A, B]) {
  const directory = await createTemporaryDirectory();
  const config = { peft_type: "LORA", base_model_name_or_path: base, r: 4, lora_alpha: 12, bias: "none", ...settings };
  await writeJson(join(directory, "adapter_config.json"), { use_dora: false, loftq_config: {}, ...config });
  await writeSafetensors(join(directory, "adapter_model.safetensors"), tensors);
  return directory;
}

test.each([
  [{}, 3],
  [{ use_rslora: true }, 6],
  [{ r: 16, rank_pattern: { q_proj: 4 }, alpha_pattern: { "layers\\.1\\..*": 2, proj: 100 } }, 0.5],
])("an adapter with %j adds %d × B·A", async (settings, scale) => {
  const mergedBase = await writeTinyBase({
    edit(name, data) {
      if (name !== `${Q}.weight`) return;
      for (const i of data.keys()) {
        for (const k of range(4)) data[i] += scale * B.data[(i >> 6) * 4 + k] * A.data[k * 64 + (i % 64)];
      }
    },
  });
  const [actual, expected] = [await runModel(await writeAdapter(settings), TOKENS), await runModel(mergedBase, TOKENS)];
  expect(computeMaxDifference(actual.logprobs, expected.logprobs)).toBeLessThan(1e-4);
  expect(computeMaxDifference(actual.logprobs, (await runModel(base, TOKENS)).logprobs)).toBeGreaterThan(0.01);
});

test.each([
  ["use_dora", true],
  ["peft_type", "IA3"],
  ["task_type", "SEQ_CLS"],
  ["bias", "all"],
  ["lora_bias", true],
  ["modules_to_save", ["lm_head"]],
  ["init_lora_weights", "pissa"],
  ["layer_replication", [[0, 2]]],
  ["alora_invocation_tokens", [1]],
  ["a_future_setting", { on: true }],
])("%s is rejected by name", async (key, value) => {
  await expectError(runModel(await writeAdapter({ [key]: value })), "ERR_UNSUPPORTED", `adapter_config.json: ${key} `);
});

test("files that do not fit are rejected", async () => {
  const expectRejection = async (settings, tensors, message) =>
    expectInputError(runModel(await writeAdapter(settings, tensors)), message);
  await expectRejection({ base_model_name_or_path: null }, [A, B], "set base_model_name_or_path");
  await expectRejection({ r: 8 }, [A, B], "does not have the rank 8");
  await expectRejection({}, [A], "lora_B.weight is missing");
  await expectRejection(
    {},
    [A, B, createRandomTensor("lm_head.lora_A.weight", [4, 64])],
    "lm_head.lora_A.weight is not supported",
  );
  await expectRejection({}, [createRandomTensor(`${Q}.lora_A.weight`, [4, 32]), B], "this model needs");
  await expectRejection(
    { trainable_token_indices: [5000] },
    [A, B, createRandomTensor(ROWS, [1, 64])],
    "no tokenizer.json names",
  );
  await expectRejection({ trainable_token_indices: [1, 2] }, [A, B, createRandomTensor(ROWS, [1, 64])], "does not fit");
  const pickled = await writeAdapter();
  renameSync(join(pickled, "adapter_model.safetensors"), join(pickled, "adapter_model.bin"));
  await expectError(runModel(pickled), "ERR_UNSUPPORTED", "adapter_model.bin is not supported");
  const extendedAdapter = await writeAdapter();
  const tokenizer = JSON.parse(readFileSync(join(base, "tokenizer.json"), "utf8"));
  tokenizer.added_tokens.push({ id: tokenizer.added_tokens.at(-1).id + 1, content: "<new>" });
  await writeJson(join(extendedAdapter, "tokenizer.json"), tokenizer);
  await expectError(runModel(extendedAdapter), "ERR_INVALID_FORMAT", "no row for the added <new>");
});

test("an adapter must have weights for exactly the modules that its config targets", async () => {
  const expectAdapterRefusal = async (settings, message) => {
    const model = await writeAdapter(settings);
    await expectInputError(runModel(model), message);
    await expectInputError(exportModel({ model, format: "merged", output: await createOutputPath() }), message);
  };
  await expectAdapterRefusal({ target_modules: ["q_proj"] }, "no LoRA weights for model.layers.0.self_attn.q_proj");
  await expectAdapterRefusal({ target_modules: "all-linear" }, "no LoRA weights for model.layers.0.self_attn.q_proj");
  await expectAdapterRefusal(
    { target_modules: ["q_proj", "up_proj"], layers_to_transform: [1] },
    "no LoRA weights for model.layers.1.mlp.up_proj",
  );
  await expectAdapterRefusal({ target_modules: ["q_proj"], exclude_modules: ".*" }, `has LoRA weights for ${Q}`);
  await expectAdapterRefusal({ target_modules: "(" }, "target_modules is not a regular expression");
  const declared = await runModel(await writeAdapter({ target_modules: ["q_proj"], layers_to_transform: 1 }), TOKENS);
  expect(declared.logprobs).toEqual((await runModel(await writeAdapter(), TOKENS)).logprobs);
});

test("importPeft writes a checkpoint's weights", async () => {
  const directory = createTestDirectory();
  await importPeft(await writeAdapter(), directory);
  expect(await withCheckpoint(directory, async (_, header) => header)).toMatchObject({ scale: 3, tokens: [] });
  const [, b] = await readTensors(join(directory, "weights.safetensors"));
  expect([b.shape, b.data[1]]).toEqual([[4, 64], B.data[4]]);
});

test("training from an adapter keeps its weights and rows, and adds the tags' rows", async () => {
  const model = await writeAdapter({ trainable_token_indices: [101, 99] }, [A, B, createRandomTensor(ROWS, [2, 64])]);
  const [plain, extended] = [createTestDirectory(), createTestDirectory()];
  await importPeft(model, plain, { directory: base });
  const { policy } = await openPolicy({ model, local });
  await policy.save(extended);
  await policy.close();
  const [before, after] = await Promise.all(
    [plain, extended].map((directory) => readTensors(join(directory, "weights.safetensors"))),
  );
  expect(after.slice(0, 2)).toEqual(before.slice(0, 2));
  expect(after[2].shape).toEqual([2 + 1 + 12, 64]);
  expect(after[2].data.subarray(0, 128)).toEqual(before[2].data);
  expect(new Set(range(12, 3).map((row) => after[2].data[row * 64])).size).toBe(12);
});

test("a run starts from an adapter and keeps its chat template", async () => {
  const model = await writeAdapter({ base_model_name_or_path: (await getTinyTask()).model });
  await writeJson(join(model, "tokenizer_config.json"), {
    chat_template: "{% for m in messages %}Q{{ m.content }}<|im_end|>{% endfor %}",
  });
  await expectInputError(run({ config: await createTinyConfig({ model, sft: undefined }) }), "no cold start");
  const { output } = await run({ config: await createTinyConfig({ model, sft: { steps: 2 }, rl: undefined }) });
  const merged = await exportModel({ model: output, format: "merged", output: await createOutputPath() });
  const [expected, actual] = [await runModel(output), await runModel(merged.output)];
  expect(actual.renderer.tokenizer.decode(actual.prefix)).toBe("Qwrite rain 12<|im_end|>");
  expect(computeMaxDifference(actual.logprobs, expected.logprobs)).toBeLessThan(1e-4);
});

test.each(["peft", "merged"])("RL starts from a %s export, with no cold start", async (format) => {
  const checkpoint = await writeTinyCheckpoint((await getTinyTask()).model);
  const { output: model } = await exportModel({ model: checkpoint, format, output: await createOutputPath() });
  const config = await createTinyConfig({
    model,
    sft: undefined,
    rl: { steps: 1, promptsPerStep: 1, learningRate: 1e-6 },
  });
  const [actual, expected] = [await runModel((await run({ config })).output), await runModel(checkpoint)];
  expect(actual.renderer.format).toEqual(FORMAT);
  expect(actual.tokens).toEqual(expected.tokens);
  expect(computeMaxDifference(actual.logprobs, expected.logprobs)).toBeLessThan(0.1);
});

test("an adapter and its base load by hub id, and an export names the base's commit", async () => {
  const hub = await startMockHub();
  const readFiles = (directory) =>
    Object.fromEntries(readdirSync(directory).map((name) => [name, readFileSync(join(directory, name))]));
  const commit = hub.publish("a/base", readFiles(base));
  hub.publish("a/adapter", readFiles(await writeAdapter({ base_model_name_or_path: "a/base" })));
  const expected = await runModel(await writeAdapter(), TOKENS);
  expect((await runModel("a/adapter", TOKENS)).logprobs).toEqual(expected.logprobs);

  const { output } = await exportModel({ model: "a/adapter", format: "peft", output: await createOutputPath() });
  const config = JSON.parse(readFileSync(join(output, "adapter_config.json"), "utf8"));
  expect(config).toMatchObject({ base_model_name_or_path: "a/base", revision: commit, target_modules: [Q] });
  expect(config.trainable_token_indices).toBeUndefined();

  const merged = await exportModel({
    model: await writeTinyCheckpoint(base),
    format: "merged",
    output: await createOutputPath(),
  });
  hub.publish("a/merged", readFiles(merged.output));
  expect((await runModel("a/merged")).renderer.format).toEqual(FORMAT);
});
