import { cpSync, readFileSync, renameSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { beforeAll, describe, expect, test } from "vitest";
import { exportModel } from "../../src/export/export.ts";
import { readModelConfig } from "../../src/model/config/model-config.ts";
import { MODEL_WEIGHTS_FILE, openWeights, SHARD_INDEX_FILE } from "../../src/model/safetensors/tensors.ts";
import { loadTokenizer } from "../../src/model/tokenizer/tokenizer.ts";
import { openPolicy } from "../../src/pipeline/open-policy.ts";
import { embed, equivalent } from "../../src/registry/jobs.ts";
import { writeJson } from "../../src/util/files.ts";
import { expectError } from "../expect-error.ts";
import { createOutputPath, EXAMPLE, LLAMA3_ROPE, local, writeTinyCheckpoint } from "../export/helpers.ts";
import { createTestDirectory, editJson, expectInputError } from "../model/scratch.ts";
import { createModelVariant } from "../scoring/helpers.ts";
import { writeTinyModel } from "../tiny-model.ts";
import { decodeSafetensors, encodeSafetensors, expectResultOrInputError } from "./damage.ts";

/** Reads every file of a model, and reaches the native code with what they say. */
async function loadAndSample(model: string) {
  const { policy, renderer } = await openPolicy({ model, local, tuning: { rank: 1 } });
  try {
    const request = { prefix: renderer.prompt({ instruction: "é 1" }), seeds: [0], maxTokens: 2, temperature: 1 };
    const [[{ tokens }]] = await policy.sample([{ ...request, stops: renderer.chat.stops }]);
    renderer.parse([...renderer.example(EXAMPLE).tokens, ...tokens], false);
  } finally {
    await policy.close();
  }
}

function copyDirectory(directory: string) {
  const copy = createTestDirectory();
  cpSync(directory, copy, { recursive: true });
  return copy;
}

let base: string;
let checkpoint: string;
let adapter: string;
beforeAll(async () => {
  const config = { num_hidden_layers: 1, rms_norm_eps: 1e-5, rope_theta: 500_000, rope_scaling: LLAMA3_ROPE };
  base = await writeTinyModel({ style: "llama3", words: ["rain"], config: { ...config, eos_token_id: [257] } });
  checkpoint = await writeTinyCheckpoint(base, { tuning: { rank: 1, targets: ["v_proj"] }, steps: 1 });
  adapter = (await exportModel({ model: checkpoint, format: "peft", output: await createOutputPath() })).output;
});

describe("a damaged file gives a result or an error that names it", () => {
  test.each(["config.json", "tokenizer.json", "tokenizer_config.json", MODEL_WEIGHTS_FILE])("a model's %s", (name) =>
    expectResultOrInputError(base, name, 20, () => loadAndSample(base)),
  );

  test("the index of a model's shards", async () => {
    const directory = copyDirectory(base);
    renameSync(join(directory, MODEL_WEIGHTS_FILE), join(directory, "1.safetensors"));
    await writeJson(join(directory, SHARD_INDEX_FILE), {
      metadata: {},
      weight_map: { "model.norm.weight": "1.safetensors" },
    });
    await expectResultOrInputError(directory, SHARD_INDEX_FILE, 20, () => loadAndSample(directory));
  });

  test.each(["checkpoint.json", "weights.safetensors"])("a checkpoint's %s", (name) =>
    expectResultOrInputError(checkpoint, name, 20, () => loadAndSample(checkpoint)),
  );

  test.each([
    "adapter_config.json",
    "adapter_model.safetensors",
    "tokenizer.json",
    "chat_template.jinja",
    "dpwriter.json",
  ])("an adapter's %s", (name) =>
    expectResultOrInputError(adapter, name, 10, () => loadAndSample(adapter), /An adapter's/),
  );

  test.each(["config.json", "tokenizer.json", "modules.json", "1_Pooling/config.json", "sentence_bert_config.json"])(
    "an embedder's %s",
    async (name) => {
      const embedder = await createModelVariant("bert");
      await expectResultOrInputError(embedder, name, 15, () => embed({ embedder, texts: ["Rain, 雨"], local }));
    },
  );

  test.each(["config.json", "spm.model"])("a classifier's %s", async (name) => {
    const model = await createModelVariant("deberta");
    const equivalence = { type: "classifier", model, tokenizer: model } as const;
    const pairs = [["rain falls on the old tin roof all night", "the sun is out over the hills and sea"]] as const;
    await expectResultOrInputError(model, name, 15, () =>
      equivalent({ equivalence, prompt: { instruction: "Hi" }, pairs, local }),
    );
  });
});

describe("a size that a file declares is validated before memory is allocated", () => {
  test.each([
    ["a token", (json) => Object.assign(json.model.vocab, { a: 2e9 })],
    ["an added token", (json) => Object.assign(json.added_tokens[0], { id: 2e9 })],
  ])("the id of %s", async (_, edit) => {
    const directory = copyDirectory(base);
    editJson(join(directory, "tokenizer.json"), edit);
    await expectError(
      loadTokenizer(directory),
      "ERR_INVALID_FORMAT",
      /tokenizer.json: it has \d+ tokens, so 2000000000 cannot be an id/,
    );
  });

  test("the number of layers", async () => {
    const directory = createTestDirectory({ "config.json": { model_type: "llama", num_hidden_layers: 1e9 } });
    await expectInputError(readModelConfig(directory), "config.json: num_hidden_layers");
  });

  test("an adapter's rank, in a tensor of no bytes", async () => {
    const file = join(copyDirectory(checkpoint), "weights.safetensors");
    const { header, data } = decodeSafetensors(readFileSync(file));
    header["model.layers.0.mlp.up_proj.lora_A"] = { dtype: "F32", shape: [2 ** 52, 0], data_offsets: [0, 0] };
    writeFileSync(file, encodeSafetensors(header, data));
    await expectInputError(
      loadAndSample(join(file, "..")),
      "up_proj.lora_A is [4503599627370496,0], but this model needs",
    );
  });

  test("the hidden size of an adapter's base", async () => {
    const [directory, wide] = [copyDirectory(adapter), copyDirectory(base)];
    editJson(join(wide, "config.json"), (json) => Object.assign(json, { hidden_size: 2 ** 40 }));
    editJson(join(directory, "adapter_config.json"), (json) => Object.assign(json, { base_model_name_or_path: wide }));
    await expectError(loadAndSample(directory), "ERR_INVALID_FORMAT", "but config.json implies");
  });
});

describe("what would load as other weights is rejected", () => {
  test("a tensor in two shards", async () => {
    const shard = readFileSync(join(base, MODEL_WEIGHTS_FILE));
    const index = { weight_map: { a: "1.safetensors", b: "2.safetensors" } };
    const directory = createTestDirectory({
      [SHARD_INDEX_FILE]: index,
      "1.safetensors": shard,
      "2.safetensors": shard,
    });
    await expectError(openWeights(directory), "ERR_INVALID_FORMAT", /2.safetensors: \S+ is in \S+1.safetensors too/);
  });

  test("an adapter's rows out of order", async () => {
    const directory = copyDirectory(checkpoint);
    const { header, data } = decodeSafetensors(readFileSync(join(directory, "weights.safetensors")));
    const adapterHeader = JSON.parse(header.__metadata__.dpwriter);
    expect(adapterHeader.tokens.reverse().length).toBeGreaterThan(1);
    header.__metadata__.dpwriter = JSON.stringify(adapterHeader);
    writeFileSync(join(directory, "weights.safetensors"), encodeSafetensors(header, data));
    await expectInputError(loadAndSample(directory), "weights.safetensors: tokens: expected ids that ascend");
  });
});
