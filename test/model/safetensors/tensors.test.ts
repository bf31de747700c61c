import { readFileSync, truncateSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import * as fc from "fast-check";
import { describe, expect, test } from "vitest";
import { openSafetensors, openWeights, writeSafetensors } from "../../../src/model/safetensors/tensors.ts";
import { InputError } from "../../../src/util/errors.ts";
import { expectError } from "../../expect-error.ts";
import { createTestDirectory, expectInputError, toBuffer } from "../scratch.ts";

function encodeFile(header: object | string, data: ArrayLike<number> = []): Buffer {
  const length = Buffer.alloc(8);
  length.writeBigUInt64LE(BigInt(toBuffer(header).length));
  return Buffer.concat([length, toBuffer(header), Uint8Array.from(data)]);
}

const createEntry = (dtype: string, shape: number[], ...data_offsets: number[]) => ({ dtype, shape, data_offsets });
const openBytes = (bytes: Buffer | string) => openWeights(createTestDirectory({ "model.safetensors": bytes }));

/** BF16 [1, 2], F16 1 and an I64. */
const SAMPLE = encodeFile(
  { b: createEntry("F16", [], 4, 6), a: createEntry("BF16", [2, 1], 0, 4), steps: createEntry("I64", [1], 6, 14) },
  [0x80, 0x3f, 0, 0x40, 0, 0x3c, 7, 0, 0, 0, 0, 0, 0, 0],
);

test("reads complete and partial tensors, and rejects other dtypes only when asked for them", async () => {
  const weights = await openBytes(SAMPLE);
  expect(weights.getInfo("a")).toEqual({ dtype: "BF16", shape: [2, 1], byteLength: 4 });
  expect([...(await weights.readFloat32("a")), ...(await weights.readFloat32("b"))]).toEqual([1, 2, 1]);
  const part = new Uint8Array(2);
  await weights.read("a", part, 2);
  expect([...part]).toEqual([0, 0x40]);
  await expect(weights.read("a", part, 3)).rejects.toThrow(RangeError);
  expect([weights.has("steps"), weights.has("c")]).toEqual([true, false]);
  await expectError(weights.readFloat32("steps"), "ERR_UNSUPPORTED", "steps has dtype I64");
  await expectError(weights.readFloat32("c"), "ERR_INVALID_FORMAT", "the tensor c is missing");
  await weights.close();
});

test("joins shards, and names one that is missing or outside the directory", async () => {
  const openShards = (second: string) =>
    openWeights(
      createTestDirectory({
        "model.safetensors.index.json": { weight_map: { a: "1.safetensors", c: second } },
        "1.safetensors": SAMPLE,
        "2.safetensors": encodeFile({ c: createEntry("F16", [1], 0, 2) }, [0, 0xc0]),
      }),
    );
  const weights = await openShards("2.safetensors");
  expect([...(await weights.readFloat32("a")), ...(await weights.readFloat32("c"))]).toEqual([1, 2, -2]);
  await weights.close();
  await expectError(openShards("3.safetensors"), "ERR_NOT_FOUND", "3.safetensors");
  await expectInputError(openShards("../2.safetensors"), "not a safetensors file in this directory");
});

test("says what a directory without safetensors holds instead", () =>
  expectError(
    openWeights(createTestDirectory({ "tiny.gguf": "" })),
    "ERR_UNSUPPORTED",
    "tiny.gguf is in a format that cannot be read",
  ));

test.each([
  ["an empty file", "", "truncated"],
  ["a git pointer", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"],
  ["a header longer than the file", Buffer.from([0, 0, 0, 5, 0, 0, 0, 0]), "truncated"],
  ["a truncated download", SAMPLE.subarray(0, -1), `at least ${SAMPLE.length} bytes`],
  ["bytes after the last tensor", Buffer.concat([SAMPLE, Buffer.alloc(1)]), "damaged"],
  ["a terabyte tensor", encodeFile({ a: createEntry("F32", [2 ** 38], 0, 2 ** 40) }), "truncated"],
  ["a wrong shape", encodeFile({ a: createEntry("F32", [2], 0, 4) }, [0, 0, 0, 0]), "does not take 4 bytes"],
  [
    "an overlap",
    encodeFile({ a: createEntry("F16", [1], 0, 2), b: createEntry("F16", [1], 0, 2) }, [0, 0]),
    "offsets of b",
  ],
  [
    "reversed offsets",
    encodeFile({ a: createEntry("U8", [2], 0, 2), b: createEntry("U8", [2], 2, 0) }),
    "offsets of b",
  ],
])("rejects %s", (_, bytes, message) => expectError(openBytes(bytes), "ERR_INVALID_FORMAT", message));

test("a file that shrinks while open is reported", async () => {
  const weights = await openBytes(SAMPLE);
  truncateSync(weights.source, 8);
  await expectError(weights.readFloat32("a"), "ERR_INVALID_FORMAT", "truncated");
  await weights.close();
});

test("the writer rejects a repeated name and a wrong shape", async () => {
  const [file, tensor] = [join(createTestDirectory(), "w"), { name: "a", shape: [1], data: new Float32Array(1) }];
  await expect(writeSafetensors(file, [tensor, tensor])).rejects.toThrow("name a is taken");
  await expect(writeSafetensors(file, [{ ...tensor, shape: [2] }])).rejects.toThrow("has 1 values, not [2]");
});

describe("properties", () => {
  const name = fc.string({ unit: "grapheme", maxLength: 6 });

  test("what is written is read back, from aligned data", async () => {
    const file = join(createTestDirectory(), "w");
    const tensor = fc.array(fc.nat(3), { maxLength: 3 }).chain((shape) => {
      const length = shape.reduce((a, b) => a * b, 1);
      // A view into a longer array.
      const data = fc.float32Array({ minLength: length + 1, maxLength: length + 1 }).map((array) => array.subarray(1));
      return fc.record({ name, shape: fc.constant(shape), data });
    });
    const tensors = fc.uniqueArray(tensor, { selector: ({ name }) => name, maxLength: 4 });
    const property = fc.property(tensors, name, async (tensors, note) => {
      await writeSafetensors(file, tensors, { note });
      expect(readFileSync(file).readUInt32LE() % 8).toBe(0);
      const weights = await openSafetensors(file);
      expect([weights.metadata, weights.listNames().length]).toEqual([{ note }, tensors.length]);
      for (const { name, shape, data } of tensors) {
        expect([weights.getInfo(name).shape, [...(await weights.readFloat32(name))]]).toEqual([shape, [...data]]);
      }
      await weights.close();
    });
    await fc.assert(property, { seed: 1, numRuns: 40 });
  });

  const damaged = fc
    .tuple(
      fc.array(fc.tuple(fc.nat(SAMPLE.length - 1), fc.nat(255)), { maxLength: 2 }),
      fc.option(fc.nat(SAMPLE.length), { freq: 2 }),
    )
    .map(([changes, end]) => {
      const bytes = Buffer.from(SAMPLE);
      for (const [index, byte] of changes) bytes[index] = byte;
      return bytes.subarray(0, end ?? undefined);
    });
  const number = fc.oneof(
    { arbitrary: fc.nat(4), weight: 4 },
    fc.constantFrom(-1, 0.5, 2 ** 31, 2 ** 40, 2 ** 53, 1e308),
  );
  const headerEntry = fc
    .tuple(fc.constantFrom("F16", "BF16", "U8", "toString"), number, fc.oneof(fc.constant(0), number))
    .map(([dtype, length, start]) => createEntry(dtype, [length], start, start + 2 * length));
  const inconsistentFiles = fc
    .tuple(fc.dictionary(name, headerEntry, { minKeys: 1, maxKeys: 2 }), fc.nat(4))
    .map(([header, valueCount]) => encodeFile(header, new Uint8Array(2 * valueCount)));
  const anyJson = fc.oneof(fc.json(), fc.dictionary(name, fc.jsonValue())).map((header) => encodeFile(header));

  test.each([
    ["damaged", damaged],
    ["inconsistent in its sizes", inconsistentFiles],
    ["arbitrary JSON", anyJson],
  ])("a file that is %s gives an InputError, or tensors that fit in it", async (_, files) => {
    const file = join(createTestDirectory(), "w");
    const outcomes = new Set();
    const property = fc.property(files, async (bytes) => {
      writeFileSync(file, bytes);
      const weights = await openSafetensors(file).catch((error) => {
        expect(error).toBeInstanceOf(InputError);
        // Not a failed allocation or a bug in the reader, wrapped as an InputError.
        expect(error.cause?.name ?? "SyntaxError").toBe("SyntaxError");
      });
      outcomes.add(weights ? "read" : "rejected");
      if (!weights) return;
      let values = 0;
      for (const name of weights.listNames()) {
        const result = await weights.readFloat32(name).catch((error) => error);
        if (result instanceof Float32Array) values += result.length;
        else expect(result).toBeInstanceOf(InputError);
      }
      await weights.close();
      expect(2 * values).toBeLessThanOrEqual(bytes.length - 8 - bytes.readUInt32LE());
    });
    await fc.assert(property, { seed: 1, numRuns: 300 });
    expect(outcomes).toEqual(new Set(["read", "rejected"]));
  });
});
