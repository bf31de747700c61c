// A seeded fuzzer: mutates one file of a directory, and checks that its reader succeeds or throws an InputError.
import { readFileSync, rmSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import * as fc from "fast-check";
import { expect, vi } from "vitest";
import { InputError } from "../../src/util/errors.ts";

// A mutated path may be parsed as a hub id.
vi.stubEnv("HF_HUB_OFFLINE", "1");

const NUMBERS = [0, 1, 3, -1, 0.5, 1e6, 2 ** 31, 4e9, 2 ** 53 - 1, 1e308];
const OTHER_VALUES = [undefined, null, true, "", "x", "(", "constructor", [], [[]], [null], {}, { toString: 1 }];
const replacementArbitrary = fc.constantFrom<unknown>(...NUMBERS, ...OTHER_VALUES);
const offsetArbitrary = fc.noBias(fc.nat(2 ** 30));

/** Each step selects a key, so that a file's few settings are mutated as often as its long arrays. */
function replaceNestedValue(value: unknown, [step, ...rest]: number[], replacement: unknown): unknown {
  if (step === undefined) return replacement;
  if (typeof value === "string" && /^\{".*\}$/.test(value))
    return JSON.stringify(replaceNestedValue(JSON.parse(value), [step, ...rest], replacement));
  const keys = typeof value === "object" && value !== null ? Object.keys(value) : [];
  if (keys.length === 0) return replacement;
  const key = keys[step % keys.length];
  return Object.assign(value, { [key]: replaceNestedValue(value[key], rest, replacement) });
}

export function encodeSafetensors(header: unknown, data: Uint8Array = Buffer.alloc(0)) {
  const length = Buffer.alloc(8);
  const json = Buffer.from(JSON.stringify(header));
  length.writeUInt32LE(json.length);
  return Buffer.concat([length, json, data]);
}

export function decodeSafetensors(bytes: Buffer) {
  const end = 8 + bytes.readUInt32LE();
  return { header: JSON.parse(`${bytes.subarray(8, end)}`), data: bytes.subarray(end) };
}

/** Returns the file's content with one JSON value replaced. */
function mutateJsonValue(name: string, bytes: Buffer, path: number[], replacement: unknown): Buffer | string {
  if (name.endsWith(".json")) return JSON.stringify(replaceNestedValue(JSON.parse(`${bytes}`), path, replacement));
  if (name.endsWith(".jsonl")) {
    const rows = `${bytes}`
      .trim()
      .split("\n")
      .map((line) => JSON.parse(line));
    return (replaceNestedValue(rows, path, replacement) as unknown[])
      .map((row) => `${JSON.stringify(row) ?? ""}\n`)
      .join("");
  }
  const { header, data } = decodeSafetensors(bytes);
  const inMetadata = path[0] % 2 === 0 && header.__metadata__;
  replaceNestedValue(inMetadata || header, [...path.slice(1), 0], replacement);
  return encodeSafetensors(header, data);
}

/** Undefined represents a deleted file. */
function createMutationArbitrary(name: string, bytes: Buffer): fc.Arbitrary<Buffer | string | undefined> {
  const truncated = offsetArbitrary.map((offset) => bytes.subarray(0, offset % bytes.length));
  const spliced = fc
    .tuple(offsetArbitrary, fc.nat(4), fc.uint8Array({ maxLength: 4 }))
    .map(([offset, removedCount, addedBytes]) => {
      const start = offset % bytes.length;
      return Buffer.concat([bytes.subarray(0, start), addedBytes, bytes.subarray(start + removedCount)]);
    });
  const flipped = fc.tuple(offsetArbitrary, fc.nat(7)).map(([offset, bit]) => {
    const copy = Buffer.from(bytes);
    copy[offset % copy.length] ^= 1 << bit;
    return copy;
  });
  const changed = fc
    .tuple(fc.array(offsetArbitrary, { minLength: 1, maxLength: 6 }), replacementArbitrary)
    .map(([path, replacement]) => mutateJsonValue(name, bytes, path, replacement));
  const structured = /\.(jsonl?|safetensors)$/.test(name) ? [{ arbitrary: changed, weight: 20 }] : [];
  return fc.noBias(fc.oneof(...structured, spliced, flipped, spliced, flipped, truncated, fc.constant(undefined)));
}

/**
 * `read` must succeed with the original file. With each mutation it must succeed too, or throw an InputError whose
 * message contains `directory` or matches `messagePattern`.
 */
export async function expectResultOrInputError(
  directory: string,
  name: string,
  numRuns: number,
  read: () => Promise<unknown>,
  messagePattern?: RegExp,
) {
  const file = join(directory, name);
  const original = readFileSync(file);
  await read();
  const property = fc.property(createMutationArbitrary(name, original), async (damaged) => {
    if (damaged === undefined) rmSync(file, { force: true });
    else writeFileSync(file, damaged);
    await read().catch((error) => {
      if (!(error instanceof InputError)) throw error;
      if (!messagePattern?.test(error.message)) expect(error.message).toContain(directory);
    });
  });
  await fc.assert(property, { seed: 1, numRuns, endOnFailure: true }).finally(() => writeFileSync(file, original));
}
