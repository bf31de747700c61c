import { expect, test } from "vitest";
import { toFloat32 } from "../../../src/model/safetensors/floats.ts";

const convertBits = (bitPatterns: number[], dtype) => [
  ...toFloat32(new Uint8Array(Uint16Array.from(bitPatterns).buffer), dtype),
];

test("converts F16 boundary values", () => {
  const bitPatterns = [0x3c00, 0xc000, 0x3555, 0x7bff, 0x0400, 0x03ff, 0x0001, 0x8000, 0x7c00, 0xfc00, 0x7e00];
  const values = [1, -2, 0.333251953125, 65504, 2 ** -14, 1023 * 2 ** -24, 2 ** -24, -0, Infinity, -Infinity, NaN];
  expect(convertBits(bitPatterns, "F16")).toEqual(values);
});

test("Bconverts F16 boundary values", () => {
  expect(convertBits([0x3f80, 0xc049, 0x0001, 0x8000, 0xff80, 0x7fc0], "BF16")).toEqual([
    1,
    -3.140625,
    2 ** -133,
    -0,
    -Infinity,
    NaN,
  ]);
});

test("bytes at an odd offset of a buffer", () => {
  expect([...toFloat32(Buffer.from([9, 0, 0, 0xc0, 0x3f]).subarray(1), "F32")]).toEqual([1.5]);
  expect([...toFloat32(Buffer.from([9, 0, 0x3c]).subarray(1), "F16")]).toEqual([1]);
});
