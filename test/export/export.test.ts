import { existsSync, readdirSync, readFileSync, truncateSync, writeFileSync } from "node:fs";
import { dirname, join } from "node:path";
import { GGMLQuantizationType, gguf } from "@huggingface/gguf";
import * as fc from "fast-check";
import { beforeAll, describe, expect, test } from "vitest";
import { exportModel } from "../../src/export/export.ts";
import { encodeGguf } from "../../src/export/gguf-file.ts";
import { listTags } from "../../src/method/format.ts";
import { writeJson } from "../../src/util/files.ts";
import { expectError } from "../expect-error.ts";
import { createTestDirectory } from "../model/scratch.ts";
import {
  computeMaxDifference,
  createOutputPath,
  FORMAT,
  LLAMA3_ROPE,
  readTensors,
  runModel,
  writeTinyBase,
  writeTinyCheckpoint,
} from "./helpers.ts";

const readJson = (...path) => JSON.parse(readFileSync(join(...path), "utf8"));
const readGguf = (directory) => gguf(join(directory, "model.gguf"), { allowLocalFile: true });
const runExport = async (model, format, options = {}) =>
  exportModel({ model, format, output: await createOutputPath(), ...options });

let base: string;
let run: string;
beforeAll(async () => {
  base = await writeTinyBase({ style: "llama3", config: { rope_parameters: { ...LLAMA3_ROPE, rope_theta: 500_000 } } });
  run = await writeTinyCheckpoint(base);
});

describe.each([
  ["tied, with an embedding matrix that grows", {}, {}],
  [
    "untied, with padding rows",
    { paddingRowCount: 40, config: { model_type: "qwen2", tie_word_embeddings: false } },
    {},
  ],
  [
    "with too few padding rows",
    { paddingRowCount: 3, style: "qwen3", config: { model_type: "qwen3" } },
    { targets: ["v_proj"] },
  ],
  ["trained in full", { paddingRowCount: 100, config: { tie_word_embeddings: false } }, { mode: "full" }],
  ["with more rows than a chunk", { paddingRowCount: 9000 }, {}],
])("a model %s", (_, options, tuning) => {
  test("loads again with its format and its log-probabilities", async () => {
    const base = await writeTinyBase(options);
    const model = await writeTinyCheckpoint(base, { tuning });
    const expected = await runModel(model);
    for (const format of tuning.mode ? ["merged"] : ["merged", "peft"]) {
      const { output, rounding } = await runExport(model, format);
      const actual = await runModel(output);
      expect(rounding.error).toBe(0);
      expect(actual.renderer.format).toEqual(FORMAT);
      expect(actual.tokens).toEqual(expected.tokens);
      expect(computeMaxDifference(actual.logprobs, expected.logprobs)).toBeLessThan(1e-4);
      if (format === "peft") continue;

      const [config, baseConfig] = [readJson(output, "config.json"), readJson(base, "config.json")];
      const tensors = await readTensors(join(output, "model.safetensors"));
      const { size } = expected.renderer.tokenizer;
      expect(config.vocab_size).toBe(Math.max(baseConfig.vocab_size, size));
      expect(config.tie_word_embeddings).toBe(baseConfig.tie_word_embeddings);
      expect(tensors.some(({ name }) => name === "lm_head.weight")).toBe(!config.tie_word_embeddings);
      const { data } = tensors.findLast(({ name }) => /embed_tokens|lm_head/.test(name));
      const column = data.filter((_, i) => i % 64 === 5);
      const mean = column.subarray(0, size).reduce((a, b) => a + b) / size;
      expect(column.subarray(size).every((value) => Math.abs(value - mean) < 1e-6)).toBe(true);
    }
  });
});

test("a merged directory suits old and new readers, and keeps the run's date", async () => {
  const { output } = await runExport(run, "merged");
  expect(readJson(output, "config.json")).toMatchObject({
    rope_theta: 500_000,
    rope_scaling: LLAMA3_ROPE,
    rope_parameters: { ...LLAMA3_ROPE, rope_theta: 500_000 },
    dtype: "float32",
    torch_dtype: "float32",
  });
  const template = readFileSync(join(output, "chat_template.jinja"), "utf8");
  expect(template).toContain("'29 Feb 2024'");
  expect(template).not.toContain("strftime_now");
  expect(readJson(output, "tokenizer_config.json").chat_template).toBe(template);
  expect(readFileSync(join(output, "README.md"), "utf8")).toContain("<goal>Goal and audience: …</goal>");
});

test("a base model's end of text and the end of turn are both stops", async () => {
  const base = await writeTinyBase({ config: { eos_token_id: 0 } });
  await writeJson(join(base, "tokenizer_config.json"), { eos_token: "<|endoftext|>" });
  await writeJson(join(base, "generation_config.json"), { repetition_penalty: 1.3 });
  const { tokenizer } = (await runModel(base)).renderer;
  const stops = [tokenizer.idOf("<|im_end|>"), tokenizer.idOf("<|endoftext|>"), 0];
  const { output } = await runExport(base, "merged");
  expect(readJson(output, "generation_config.json").eos_token_id).toEqual(stops);
  expect(readJson(output, "generation_config.json").repetition_penalty).toBeUndefined();
  expect(readJson(output, "tokenizer_config.json").eos_token).toBe("<|im_end|>");
  expect(readFileSync(join(output, "chat_template.jinja"), "utf8")).toMatch(/^{% for m in messages %}<\|im_start/);
  const { metadata } = await readGguf((await runExport(base, "gguf")).output);
  expect(["eos", "eot", "eom"].map((kind) => metadata[`tokenizer.ggml.${kind}_token_id`])).toEqual(stops);
});

test("a GGUF has the template, visible tags, and types that suit each tensor", async () => {
  const { output } = await runExport(run, "gguf", { type: "Q4_0" });
  const { metadata, tensorInfos } = await readGguf(output);
  const getTokenType = (token) =>
    metadata["tokenizer.ggml.token_type"][metadata["tokenizer.ggml.tokens"].indexOf(token)];
  expect(listTags(FORMAT).map(getTokenType)).toEqual(Array(12).fill(4));
  expect(getTokenType("<|eot_id|>")).toBe(3);
  expect(metadata["tokenizer.chat_template"]).toContain("29 Feb 2024");
  expect(Object.fromEntries(tensorInfos.map(({ name, dtype }) => [name, GGMLQuantizationType[dtype]]))).toMatchObject({
    "token_embd.weight": "Q8_0",
    "blk.1.ffn_down.weight": "Q4_0",
    "output_norm.weight": "F32",
    "rope_freqs.weight": "F32",
  });
  const modelfile = readFileSync(join(output, "Modelfile"), "utf8");
  expect(modelfile).toContain('PARAMETER stop "<|eot_id|>"');
  expect(modelfile).toContain("29 Feb 2024");
  expect(modelfile).not.toContain("<|begin_of_text|>");
});

test("an independent reader parses any GGUF metadata", async () => {
  const directory = createTestDirectory();
  const text = fc.string({ unit: "grapheme" });
  const property = fc.property(fc.array(text), text, fc.nat(), fc.int32Array(), async (list, name, count, ids) => {
    const chunks = [];
    for await (const chunk of encodeGguf({ list, name, count, ids, absent: undefined }, [])) chunks.push(chunk);
    writeFileSync(join(directory, "model.gguf"), Buffer.concat(chunks));
    expect((await readGguf(directory)).metadata).toMatchObject({ list, name, count, ids: [...ids], kv_count: 4n });
  });
  await fc.assert(property, { seed: 1, numRuns: 20 });
});

test("rounding is measured, and an update that bf16 rounds to zero gives a warning", async () => {
  const errors = [];
  for (const type of ["f16", "q8_0", "q4_0"]) errors.push((await runExport(run, "gguf", { type })).rounding.error);
  expect(errors[0]).toBeGreaterThan(1e-5);
  expect(errors[0]).toBeLessThan(2 ** -11);
  expect(errors[1]).toBeGreaterThan(5 * errors[0]);
  expect(errors[2]).toBeGreaterThan(5 * errors[1]);

  const bf16Base = (await runExport(base, "merged", { type: "bf16" })).output;
  const smallUpdate = await writeTinyCheckpoint(bf16Base, { steps: 1, learningRate: 1e-6 });
  const warnings = [];
  const onProgress = (event) => event.type === "warning" && warnings.push(event.message);
  expect((await runExport(smallUpdate, "merged", { onProgress })).rounding.kept).toBe(1);
  expect(warnings).toEqual([]);
  expect((await runExport(smallUpdate, "merged", { type: "bf16", onProgress })).rounding.kept).toBeLessThan(0.2);
  expect(warnings).toEqual([expect.stringContaining("bf16 rounds away")]);
});

test("only an earlier export is replaced, and an interrupted one leaves it intact", async () => {
  const { output } = await runExport(run, "peft");
  const { files } = await exportModel({ model: run, format: "merged", output });
  expect(readdirSync(output).sort()).toEqual(files.toSorted());

  const controller = new AbortController();
  const interrupted = { signal: controller.signal, onProgress: () => controller.abort(new Error("enough")) };
  await expect(exportModel({ model: run, format: "gguf", output, ...interrupted })).rejects.toThrow("enough");
  expect(readdirSync(output).sort()).toEqual(files.toSorted());
  expect(readdirSync(dirname(output))).toEqual(["export"]);

  await expectError(
    exportModel({ model: output, format: "gguf", output }),
    "ERR_OUTPUT_CONFLICT",
    "is the model being exported",
  );
  writeFileSync(join(output, "notes.txt"), "mine");
  await expectError(exportModel({ model: run, format: "merged", output }), "ERR_OUTPUT_CONFLICT", "holds notes.txt");
  await expectError(
    exportModel({ model: run, format: "merged", output: base }),
    "ERR_OUTPUT_CONFLICT",
    "is the model being exported",
  );
  await expectError(
    exportModel({ model: run, format: "merged", output: join(output, "notes.txt") }),
    "ERR_OUTPUT_CONFLICT",
    "cannot be",
  );
  expect(existsSync(join(output, "notes.txt"))).toBe(true);
});

test("what cannot be exported is rejected with the reason", async () => {
  await expectError(runExport(run, "onnx"), "ERR_INVALID_SETTING", "not one of peft, merged, gguf");
  await expectError(runExport(run, "merged", { type: "q8_0" }), "ERR_INVALID_SETTING", "use f32, f16, bf16");
  await expectError(runExport(run, "gguf", { output: "a.gguf" }), "ERR_INVALID_SETTING", "give a directory");
  await expectError(runExport(base, "peft"), "ERR_UNSUPPORTED", "has no adapter");
  await expectError(
    runExport(await writeTinyCheckpoint(base, { tuning: { mode: "full" } }), "peft"),
    "ERR_UNSUPPORTED",
    "trained in full",
  );
  const huge = await writeTinyBase({ edit: (name, data) => name.includes("up_proj") && data.fill(1e6) });
  await expectError(runExport(huge, "gguf"), "ERR_LIMIT_EXCEEDED", "ffn_up.weight has values that f16 cannot hold");
  await writeJson(join(huge, "tokenizer.json"), { ...readJson(huge, "tokenizer.json"), pre_tokenizer: null });
  await expectError(runExport(huge, "gguf"), "ERR_UNSUPPORTED", "pre_tokenizer");

  const moved = await writeTinyCheckpoint(base);
  const metadata = readJson(moved, "checkpoint.json");
  for (const other of [{ style: "llama3", config: { num_hidden_layers: 1 } }, { words: [] }]) {
    await writeJson(join(moved, "checkpoint.json"), { ...metadata, base: await writeTinyBase(other) });
    await expectError(runExport(moved, "merged"), "ERR_INVALID_FORMAT", "made for another model");
  }
  truncateSync(join(moved, "weights.safetensors"), 9000);
  await expectError(runExport(moved, "merged"), "ERR_INVALID_FORMAT", "weights.safetensors: the file is truncated");
});

test.each([
  ["qwen2", "\\p{N}"],
  ["llama-bpe", "\\p{N}{1,3}"],
])("a GGUF names the %s pre-tokenizer", async (name, digits) => {
  const model = await writeTinyBase();
  const Regex = `(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\\r\\n\\p{L}\\p{N}]?\\p{L}+|${digits}| ?[^\\s\\p{L}\\p{N}]+[\\r\\n]*|\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+`;
  const pretokenizers = [
    { type: "Split", pattern: { Regex }, behavior: "Isolated", invert: false },
    { type: "ByteLevel", add_prefix_space: false, use_regex: false },
  ];
  const pre_tokenizer = { type: "Sequence", pretokenizers };
  await writeJson(join(model, "tokenizer.json"), { ...readJson(model, "tokenizer.json"), pre_tokenizer });
  expect((await readGguf((await runExport(model, "gguf")).output)).metadata["tokenizer.ggml.pre"]).toBe(name);
});
