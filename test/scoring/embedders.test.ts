import { rm, truncate } from "node:fs/promises";
import { join } from "node:path";
import * as fc from "fast-check";
import { describe, expect, test } from "vitest";
import { embed, equivalent, InputError, openEmbedder, score } from "../../src/index.ts";
import { encodeTruncated } from "../../src/model/tokenizer/encoder-input.ts";
import { loadTokenizer } from "../../src/model/tokenizer/tokenizer.ts";
import { ModelRegistry } from "../../src/registry/model-registry.ts";
import { dot } from "../../src/util/numbers.ts";
import { expectInputError } from "../model/scratch.ts";
import { writeTinyModel } from "../tiny-model.ts";
import { computeMaxError, createModelVariant, getFixturePath, local, readFixture, TOLERANCE } from "./helpers.ts";

const expected = await readFixture("expected.json");
const { texts } = expected;
const POOLING = "1_Pooling/config.json";

describe("vectors equal sentence-transformers'", () => {
  test("the older pooling flags are read, and a bare BERT directory is pooled by the mean", async () => {
    const flags = { pooling_mode_mean_tokens: false, pooling_mode_cls_token: true };
    const embedder = await createModelVariant("bert", { [POOLING]: flags });
    expect(computeMaxError(await embed({ embedder, texts, local }), expected.bert.cls)).toBeLessThan(TOLERANCE);
    await rm(join(embedder, "modules.json"));
    expect(computeMaxError(await embed({ embedder, texts, local }), expected.bert.mean)).toBeLessThan(TOLERANCE);
  });

  test("Qwen3-Embedding pools its closing token, for a word alone and beside longer texts", async () => {
    const options = { embedder: getFixturePath("qwen3"), local };
    const reference = expected.qwen3.lasttoken;
    expect(computeMaxError(await embed({ ...options, texts: ["rain"] }), [reference[0]])).toBeLessThan(TOLERANCE);
    expect(computeMaxError(await embed({ ...options, texts }), reference)).toBeLessThan(TOLERANCE);
  });

  test("16-bit weights stay close", async () => {
    const vectors = await embed({ embedder: getFixturePath("bert"), texts, local: { ...local, precision: "f16" } });
    expect(computeMaxError(vectors, expected.bert.mean)).toBeLessThan(5e-3);
  });
});

describe.each(["bert", "qwen3"])("%s", (name) => {
  test("a vector does not depend on its batch", async () => {
    const embedder = await openEmbedder({ embedder: getFixturePath(name), local });
    const unbatched = await Promise.all(texts.map(async (text) => [...(await embedder.embed([text]))[0]]));
    const indices = fc.array(fc.nat(texts.length - 1), { minLength: 1, maxLength: 40, size: "max" });
    const property = fc.property(indices, async (batch) => {
      const vectors = await embedder.embed(batch.map((i) => texts[i]));
      const reference = batch.map((i) => unbatched[i]);
      expect(computeMaxError(vectors, reference)).toBeLessThan(TOLERANCE);
    });
    await fc.assert(property, { seed: 1, numRuns: 8 });
    expect(await embedder.embed([])).toEqual([]);
    await expect(embedder.embed(texts, AbortSignal.abort(new Error("stop")))).rejects.toThrow("stop");
    await embedder.close();
    await expect(embedder.embed(texts)).rejects.toThrow("closed");
  });

  test("only the truncating mode ignores the text after the first window", async () => {
    await using registry = new ModelRegistry({ local });
    const embedder = await registry.openEmbedder(getFixturePath(name));
    const stories = ["the rain ", "zebra quiz "].map((ending) => texts[6] + ending.repeat(60));
    const [first, second] = await embedder.embed(stories);
    expect(dot(first, second)).toBeLessThan(0.9999);
    const truncated = await embedder.withMode({ truncate: true }).embed(texts);
    expect(computeMaxError(truncated, expected[name].truncated)).toBeLessThan(TOLERANCE);
  });

  test("encoding a text's start gives the first tokens of the whole", async () => {
    const tokenizer = await loadTokenizer(getFixturePath(name));
    const unit = fc.constantFrom("the", "rain", " ", "  ", "\n", ".", "雨", "\u200b".repeat(9), "é");
    const property = fc.property(fc.string({ unit, maxLength: 60, size: "max" }), fc.nat(12), (text, room) => {
      const [whole, limit] = [tokenizer.encode(text), room + 1];
      expect(encodeTruncated(tokenizer, text, limit)).toEqual({
        tokens: whole.slice(0, limit),
        cut: whole.length > limit,
      });
    });
    await fc.assert(property, { seed: 1, numRuns: 300 });
  });
});

describe("text in a script outside the vocabulary", () => {
  const CHINESE = ["老人走到河边", "火车停在雪原上"];

  test.each([CHINESE[0], "οδος δοσο"])("%s is rejected by a WordPiece model but not a byte-level one", async (text) => {
    const options = { texts: ["rain", text], local };
    await expectInputError(
      embed({ ...options, embedder: getFixturePath("bert") }),
      `cannot read the text that begins "${text}"`,
    );
    expect(await embed({ ...options, embedder: getFixturePath("qwen3") })).toHaveLength(2);
  });

  test("stops training only if no sample of a group is readable", async () => {
    await using registry = new ModelRegistry({ local });
    const embedder = (await registry.openEmbedder(getFixturePath("bert"))).withMode({ rejectUnreadable: "all" });
    expect(await embedder.embed([...CHINESE, "the rain"])).toHaveLength(3);
    await expectInputError(embedder.embed(CHINESE), "cannot read the text");
  });
});

describe("invalid models", () => {
  const module = (type: string, path = "") => ({ type: `sentence_transformers.models.${type}`, path });
  test.each([
    ["bert", "config.json", { model_type: "mpnet" }, 'model_type "mpnet"'],
    ["bert", "config.json", { hidden_act: "relu" }, 'hidden_act "relu"'],
    ["bert", "config.json", { position_embedding_type: "relative_key" }, "position_embedding_type"],
    ["bert", "config.json", { num_hidden_layers: 1 }, "the 1 layers"],
    ["bert", "config.json", { intermediate_size: 2 ** 40 }, "intermediate.dense.weight is [48,32]"],
    ["bert", "modules.json", [module("Transformer"), module("Pooling", "1_Pooling"), module("Dense")], "Dense"],
    ["bert", POOLING, { pooling_mode_max_tokens: true }, '"mean + max"'],
    ["bert", POOLING, { pooling_mode: "weightedmean" }, "weightedmean"],
    ["bert", "config_sentence_transformers.json", { default_prompt_name: "query" }, "default_prompt_name"],
    ["bert", "tokenizer_config.json", { truncation_side: "left" }, "truncation_side"],
    [
      "bert",
      "tokenizer.json",
      { post_processor: { type: "BertProcessing", cls: ["a", 2], sep: ["b", 900] } },
      "id 900",
    ],
    ["qwen3", POOLING, { pooling_mode: "mean" }, 'pooling mode "mean"'],
    ["qwen3", "config.json", { is_causal: false }, "is_causal"],
  ])("%s, %s: %j", async (name, file, change, message) => {
    const error = await embed({ embedder: await createModelVariant(name, { [file]: change }), texts, local }).catch(
      (e) => e,
    );
    expect(error).toBeInstanceOf(InputError);
    expect(error.message).toContain(message);
  });

  test("a chat model, and truncated weights", async () => {
    await expect(embed({ embedder: await writeTinyModel(), texts, local })).rejects.toThrow("is not an embedder");
    const embedder = await createModelVariant("bert");
    await truncate(join(embedder, "model.safetensors"), 50_000);
    await expect(embed({ embedder, texts, local })).rejects.toThrow("model.safetensors: the file is truncated");
  });
});

test("a pair is the same where its cosine passes the threshold", async () => {
  const cosine = dot(expected.bert.mean[5], expected.bert.mean[7]);
  const compareAtThreshold = (threshold: number) =>
    equivalent({
      prompt: { instruction: "Tell a story." },
      pairs: [[texts[5], texts[7]]],
      equivalence: { type: "embedding", model: getFixturePath("bert"), threshold },
      local,
    });
  expect([await compareAtThreshold(cosine - 1e-3), await compareAtThreshold(cosine + 1e-3)]).toEqual([[true], [false]]);
});

test("score takes the config's quality setting, and checks it", async () => {
  const items = ["A quiet harbour.", "ha ha ha ha ha ha ha ha"].map((answer) => ({
    prompt: { instruction: "Hi" },
    answer,
  }));
  const scores = await score({ items, quality: { type: "fluency", model: await writeTinyModel() }, local });
  expect(scores.map(Number.isFinite)).toEqual([true, true]);
  expect(scores[0]).not.toBe(scores[1]);
  await expect(score({ items, quality: { type: "model" } })).rejects.toThrow("quality: model");
});

test("invisible characters do not change a vector", async () => {
  const texts = ["the harbour", "the har\u200bbo\u00adur\u2060"];
  const [expected, actual] = await embed({ texts, embedder: getFixturePath("qwen3"), local });
  expect(computeMaxError([actual], [[...expected]])).toBeLessThan(TOLERANCE);
});
