import * as fc from "fast-check";
import { expect, test } from "vitest";
import { sampleTokens } from "../../../../../src/engine/local/backends/ggml/sampling/token-sampling.ts";
import { range, splitIntoChunks, sum } from "../../../../../src/util/numbers.ts";
import { createRandom, sampleGaussian } from "../../../../../src/util/random.ts";
import { sampleByBruteForce, samplingSettings } from "../../sampling-reference.ts";

const BLOCK_SIZE = 8;

function createDistributions(rows: number[][]) {
  const blocks = splitIntoChunks(rows.flat(), BLOCK_SIZE);
  return {
    sums: Float32Array.from(blocks, sum),
    blocksPerRow: rows[0].length / BLOCK_SIZE,
    blockSize: BLOCK_SIZE,
    read: async (blockIndices) => Float32Array.from(blockIndices.flatMap((block) => blocks[block])),
  };
}

test("greedy, top-k, top-p and min-p sample the same token as brute force", async () => {
  const spreads = fc.constantFrom(0.1, 2, 10);
  const property = fc.asyncProperty(
    fc.nat(),
    spreads,
    fc.array(samplingSettings, { minLength: 4 }),
    async (seed, spread, settingsList) => {
      const random = createRandom(seed);
      const rows = range(2).map(() => {
        const weights = range(80).map((id) => (id < 70 ? Math.exp(spread * sampleGaussian(random)) : 0));
        return weights.map((weight) => Math.fround(weight / sum(weights)));
      });
      const requests = settingsList.map((settings, i) => ({ rowIndex: i % 2, settings, uniform: random() }));
      const expected = requests.map(({ rowIndex, settings, uniform }) => {
        const token = sampleByBruteForce(rows[rowIndex], settings, uniform);
        return { token, probability: rows[rowIndex][token] };
      });
      expect(await sampleTokens(createDistributions(rows), requests)).toEqual(expected);
    },
  );
  await fc.assert(property, { seed: 1, numRuns: 150 });
});

test.each([0, 1 - 2 ** -53])("a uniform of %d never samples a zero-probability token", async (uniform) => {
  const row = range(32).map((id) => (id > 9 && id < 20 ? Math.fround(0.1) : 0));
  const requests = [{}, { topK: 30 }].map((truncation) => ({
    rowIndex: 0,
    settings: { temperature: 1, ...truncation },
    uniform,
  }));
  for (const { token } of await sampleTokens(createDistributions([row]), requests))
    expect(row[token]).toBeGreaterThan(0);
});
