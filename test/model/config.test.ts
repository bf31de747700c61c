import { describe, expect, test } from "vitest";
import { readModelConfig } from "../../src/model/config/model-config.ts";
import { expectError } from "../expect-error.ts";
import { createTestDirectory, expectInputError } from "./scratch.ts";

const readConfig = (fields: object) =>
  readModelConfig(createTestDirectory({ "config.json": { model_type: "llama", ...fields } }));

test("reads a Llama config, and ignores fields that do not change the computation", async () => {
  const config = await readConfig({
    architectures: ["LlamaForCausalLM"],
    hidden_size: 576,
    intermediate_size: 1536,
    num_hidden_layers: 30,
    num_attention_heads: 9,
    num_key_value_heads: 3,
    vocab_size: 49152,
    max_position_embeddings: 8192,
    rms_norm_eps: 1e-5,
    rope_theta: 100000,
    rope_scaling: null,
    tie_word_embeddings: true,
    torch_dtype: "bfloat16",
  });
  expect(config).toEqual({
    architecture: "llama",
    head: "causal",
    layerCount: 30,
    hiddenSize: 576,
    intermediateSize: 1536,
    headCount: 9,
    kvHeadCount: 3,
    headDim: 64,
    vocabSize: 49152,
    normEps: 1e-5,
    contextLength: 8192,
    tiedEmbeddings: true,
    qkvBias: false,
    outputBias: false,
    mlpBias: false,
    qkNorm: false,
    ropeTheta: 100000,
  });
});

test.each([
  [
    { num_attention_heads: 64 },
    { kvHeadCount: 64, headDim: 64, vocabSize: 32000, tiedEmbeddings: false, ropeTheta: 10000 },
  ],
  [
    { attention_bias: true, mlp_bias: true },
    { qkvBias: true, outputBias: true, mlpBias: true },
  ],
  [
    { model_type: "qwen2", attention_bias: true },
    { qkvBias: true, outputBias: false, qkNorm: false },
  ],
  [
    { model_type: "qwen2", sliding_window: 512, use_sliding_window: false },
    { qkvBias: true, vocabSize: 151936 },
  ],
  [
    { model_type: "qwen3", hidden_size: 1024 },
    { headDim: 128, qkvBias: false, qkNorm: true },
  ],
  [{ model_type: "qwen3", architectures: ["Qwen3ForSequenceClassification"], id2label: { 0: "x" } }, { head: "score" }],
])("%j gives %j", async (fields, expected) => {
  expect(await readConfig(fields)).toMatchObject(expected);
});

describe("Llama 3's rotary scaling", () => {
  const scaling = { factor: 32, low_freq_factor: 1, high_freq_factor: 4, original_max_position_embeddings: 8192 };

  test.each([
    { rope_theta: 500000, rope_scaling: { rope_type: "llama3", ...scaling } },
    { rope_theta: 500000, rope_scaling: { type: "llama3", ...scaling } },
    { rope_parameters: { rope_theta: 500000, rope_type: "llama3", ...scaling } },
    { rope_parameters: { rope_theta: 500000, rope_type: "llama3", ...scaling }, rope_scaling: null, rope_theta: null },
  ])("is the same in old and new files: %j", async (fields) => {
    expect(await readConfig(fields)).toMatchObject({
      ropeTheta: 500000,
      ropeScaling: { factor: 32, lowFreqFactor: 1, highFreqFactor: 4, originalContextLength: 8192 },
    });
  });

  test("is absent for the default type", async () => {
    const { ropeTheta, ropeScaling } = await readConfig({ rope_parameters: { rope_type: "default", rope_theta: 1e6 } });
    expect([ropeTheta, ropeScaling]).toEqual([1e6, undefined]);
  });
});

test.each([
  [{ model_type: "gemma3" }, 'model_type "gemma3" is not supported'],
  [{ model_type: "constructor" }, 'model_type "constructor" is not supported'],
  [{ rope_scaling: { type: "yarn", factor: 4 } }, 'rope type "yarn"'],
  [{ rope_parameters: { rope_type: "dynamic" } }, 'rope type "dynamic"'],
  [{ rope_parameters: { rope_type: "default" }, rope_scaling: { type: "linear" } }, 'rope type "linear"'],
  [{ partial_rotary_factor: 0.5 }, "partial_rotary_factor 0.5"],
  [{ quantization_config: { quant_method: "awq" } }, "quantization_config"],
  [{ hidden_act: "gelu" }, 'hidden_act "gelu"'],
  [{ model_type: "qwen2", use_sliding_window: true }, "sliding window"],
  [{ model_type: "qwen3", layer_types: ["full_attention", "sliding_attention"] }, "sliding window"],
  [{ architectures: ["LlamaForTokenClassification"] }, 'architecture "LlamaForTokenClassification"'],
  [{ architectures: ["LlamaForSequenceClassification"] }, "a classifier with 2 labels"],
])("rejects %j by name", (fields, message) => expectError(readConfig(fields), "ERR_UNSUPPORTED", message));

test.each([
  [{ rope_scaling: { rope_type: "llama3", factor: 8 } }, "needs factor, low_freq_factor"],
  [{ num_key_value_heads: 5 }, "not a multiple of num_key_value_heads"],
  [{ hidden_size: 100 }, "hidden_size / num_attention_heads is 3.125"],
])("rejects the inconsistent %j", (fields, message) => expectError(readConfig(fields), "ERR_INVALID_FORMAT", message));

test("names a field of the wrong type", () =>
  expectInputError(readConfig({ num_hidden_layers: "12" }), "config.json: num_hidden_layers"));

test("names a config that is not JSON", () =>
  expectInputError(readModelConfig(createTestDirectory({ "config.json": "{" })), "config.json: not valid JSON"));
