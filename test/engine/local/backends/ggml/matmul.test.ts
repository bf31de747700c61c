import * as fc from "fast-check";
import { expect, test } from "vitest";
import { MatmulOps } from "../../../../../src/engine/local/backends/ggml/matmul.ts";
import { Graph } from "../../../../../src/engine/local/backends/ggml/runtime/graph.ts";
import { findBalancedSplitIndex, range, sum } from "../../../../../src/util/numbers.ts";
import { createRandom, sampleGaussian } from "../../../../../src/util/random.ts";
import { getRelativeError, openTestEngine } from "../../helpers.ts";

const TOLERANCES = { f32: 1e-5, f16: 5e-3, bf16: 4e-2 };
/** Odd sizes, complete tiles, and a row stride that collides in the cache and so is copied first. */
const size = fc.oneof(fc.integer({ min: 2, max: 70 }), fc.constantFrom(32, 64, 96, 128));
const width = fc.oneof(size, fc.constant(1024));
const precision = fc.constantFrom("f32", "f16", "bf16");

function createMatrix(width, rowCount, ...seed) {
  const random = createRandom(width, rowCount, ...seed);
  const values = Float32Array.from({ length: width * rowCount }, () => sampleGaussian(random));
  return { values, shape: [width, rowCount], getValue: (column, row) => values[row * width + column] };
}
const tabulateMatrix = (width, rowCount, value) =>
  range(rowCount).flatMap((row) => range(width).map((column) => value(column, row)));
const sumTerms = (length, term) => sum(range(length).map(term));

async function checkMatmul(type, build, expected) {
  const { device } = (await openTestEngine()).backend;
  const actual = await device.withLock(async () => {
    const g = new Graph(device);
    const matmul = new MatmulOps(g, type);
    const input = ({ shape, values }) => g.input("f32", shape, values);
    const result = g.addOutput(build(matmul, input, (weight) => matmul.toOperand(input(weight))));
    await g.run();
    return device.read(result);
  });
  expect(getRelativeError(actual, expected)).toBeLessThan(TOLERANCES[type]);
}
const assertProperty = (...args) => fc.assert(fc.asyncProperty(...args), { seed: 1, numRuns: 25 });

test("linearWithLora matches the reference, fused or not", () =>
  assertProperty(precision, size, size, size, fc.integer({ min: 1, max: 20 }), (type, k, m, n, rank) => {
    const w = createMatrix(k, m, 0);
    const x = createMatrix(k, n, 1);
    const b = createMatrix(m, rank, 2);
    const lowRank = createMatrix(rank, n, 3);
    return checkMatmul(
      type,
      (matmul, input, weight) => matmul.linearWithLora(weight(w), input(x), input(b), input(lowRank)),
      tabulateMatrix(
        m,
        n,
        (i, t) =>
          sumTerms(k, (j) => w.getValue(j, i) * x.getValue(j, t)) +
          sumTerms(rank, (r) => b.getValue(i, r) * lowRank.getValue(r, t)),
      ),
    );
  }));

test("computeInputGradient sums over several weights", () =>
  assertProperty(precision, width, fc.array(size, { minLength: 1, maxLength: 3 }), (type, k, outputs) => {
    const ws = outputs.map((m, i) => createMatrix(k, m, i));
    const dys = outputs.map((m, i) => createMatrix(m, 5, "dy", i));
    return checkMatmul(
      type,
      (matmul, input, weight) => matmul.computeInputGradient(ws.map(weight), dys.map(input)),
      tabulateMatrix(k, 5, (j, t) =>
        sum(outputs.map((m, part) => sumTerms(m, (i) => ws[part].getValue(j, i) * dys[part].getValue(i, t)))),
      ),
    );
  }));

test("computeWeightGradient sums over tokens", () =>
  assertProperty(precision, width, size, (type, m, tokenCount) => {
    const a = createMatrix(m, tokenCount, 0);
    const b = createMatrix(6, tokenCount, 1);
    return checkMatmul(
      type,
      (matmul, input) => matmul.computeWeightGradient(input(a), input(b)),
      tabulateMatrix(m, 6, (i, j) => sumTerms(tokenCount, (t) => a.getValue(i, t) * b.getValue(j, t))),
    );
  }));

test("findBalancedSplitIndex minimizes the imbalance", async () => {
  const property = fc.property(fc.array(fc.nat(500)), (sizes) => {
    const getImbalance = (splitIndex) => Math.abs(sum(sizes) - 2 * sum(sizes.slice(0, splitIndex)));
    expect(getImbalance(findBalancedSplitIndex(sizes))).toBe(Math.min(...range(sizes.length + 1).map(getImbalance)));
  });
  await fc.assert(property, { seed: 1 });
});
