import { readFile, rename, writeFile } from "node:fs/promises";
import { join } from "node:path";
import * as fc from "fast-check";
import { expect, test } from "vitest";
import { getPositionBucket } from "../../src/engine/local/nn/deberta.ts";
import { equivalent, InputError } from "../../src/index.ts";
import { loadSentencePiece } from "../../src/model/tokenizer/sentencepiece.ts";
import { clamp, range } from "../../src/util/numbers.ts";
import { createModelVariant, getFixturePath, local, readFixture } from "./helpers.ts";

const { texts, deberta: expected } = await readFixture("expected.json");
const pairs = expected.pairs.map(([a, b]) => [texts[a], texts[b]]);
const settings = {
  type: "classifier",
  model: getFixturePath("deberta"),
  tokenizer: getFixturePath("deberta"),
} as const;
const prompt = { instruction: "Tell a story." };
const SPM = getFixturePath("deberta/spm.model");

test("spm.model gives transformers' tokens, and a typed separator stays text", async () => {
  const tokenizer = await loadSentencePiece(SPM);
  expect(texts.map((text) => tokenizer.encode(text).slice(0, 128))).toEqual(expected.ids);
  expect(tokenizer.encode("a [SEP] b")).not.toContain(tokenizer.idOf("[SEP]"));
});

test("a truncated spm.model is rejected by name", async () => {
  const [bytes, file] = [await readFile(SPM), join(await createModelVariant("deberta"), "spm.model")];
  const property = fc.property(fc.oneof(fc.nat(1500), fc.nat(bytes.length - 1)), async (length) => {
    await writeFile(file, bytes.subarray(0, length));
    await expect(loadSentencePiece(file)).rejects.toThrow(`${file}: cannot be read`);
  });
  await fc.assert(property, { seed: 1, numRuns: 60 });
});

test("every distance falls in transformers' bucket", () => {
  const buckets = range(1023, -511).map((d) => getPositionBucket(d, { positionBucketCount: 256, contextLength: 512 }));
  expect(buckets).toEqual(expected.buckets.map((bucket) => clamp(bucket + 256, 0, 511)));
});

test("short answers go by their words, and the others by the threshold", async () => {
  const verdicts = (threshold?: number) =>
    equivalent({ prompt, pairs: [pairs[0], pairs[5]], equivalence: { ...settings, threshold }, local });
  const probability = expected.probabilities[5];
  expect(await verdicts(probability * 0.95)).toEqual([false, true]);
  expect(await verdicts(probability * 1.05)).toEqual([false, false]);
  expect(await verdicts()).toEqual([false, probability > 0.102]);
});

test.each([
  [{ model_type: "bert" }, 'model_type "bert"'],
  [{ share_att_key: false }, "share_att_key"],
  [{ pos_att_type: ["c2p"] }, 'pos_att_type "c2p"'],
  [{ conv_kernel_size: 3 }, "conv_kernel_size"],
  [{ position_buckets: -1 }, "position_buckets"],
])("%j is rejected", async (change, message) => {
  const equivalence = { ...settings, model: await createModelVariant("deberta", { "config.json": change }) };
  const error = await equivalent({ prompt, pairs, equivalence, local }).catch((e) => e);
  expect(error).toBeInstanceOf(InputError);
  expect(error.message).toContain(message);
});

test("a PyTorch pickle is named, not read", async () => {
  const model = await createModelVariant("deberta");
  await rename(join(model, "model.safetensors"), join(model, "pytorch_model.bin"));
  await expect(equivalent({ prompt, pairs, equivalence: { ...settings, model }, local })).rejects.toThrow(
    "pytorch_model.bin is in a format that cannot be read",
  );
});
