import * as fc from "fast-check";
import { expect, test } from "vitest";
import { loadTokenizer } from "../../../src/model/tokenizer/tokenizer.ts";
import { createTemporaryDirectory } from "../../tiny-model.ts";
import { writeTinyTokenizer } from "../tiny-tokenizer.ts";

test("byte tokens in any order decode as their bytes do, broken characters included", async () => {
  const directory = await createTemporaryDirectory();
  await writeTinyTokenizer(directory, {});
  const tokenizer = await loadTokenizer(directory);
  const text = "!é字😀\ufffd\ufeff";
  const [bytes, ids] = [Buffer.from(text), tokenizer.encode(text)];
  expect(ids).toHaveLength(bytes.length);
  const property = fc.property(fc.array(fc.nat(bytes.length - 1), { maxLength: 30 }), (indices) => {
    expect(tokenizer.decode(indices.map((i) => ids[i]))).toBe(Buffer.from(indices.map((i) => bytes[i])).toString());
  });
  await fc.assert(property, { seed: 1, numRuns: 300 });
});
