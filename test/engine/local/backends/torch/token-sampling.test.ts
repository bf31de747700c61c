import * as fc from "fast-check";
import { expect, test } from "vitest";
import { withScope } from "../../../../../src/engine/local/backends/torch/runtime/scope.ts";
import { upload } from "../../../../../src/engine/local/backends/torch/runtime/transfer.ts";
import { sampleTokens } from "../../../../../src/engine/local/backends/torch/sampling/token-sampling.ts";
import { range, sum } from "../../../../../src/util/numbers.ts";
import { createRandom, sampleGaussian } from "../../../../../src/util/random.ts";
import { openTestEngine } from "../../helpers.ts";
import { sampleByBruteForce, samplingSettings } from "../../sampling-reference.ts";

const { device } = (await openTestEngine()).backend;

function sampleOnDevice(rows, uniforms, settings) {
  return withScope(() => {
    const probabilities = upload(device, Float32Array.from(rows.flat())).view(rows.length, -1);
    return sampleTokens(probabilities, upload(device, Float64Array.from(uniforms)).view(-1, 1), settings);
  });
}

test("greedy, top-k, top-p and min-p sample the token that brute force does, also beyond the first candidates", async () => {
  const batches = fc.array(samplingSettings, { minLength: 1, maxLength: 6 });
  const property = fc.property(fc.nat(), fc.constantFrom(0.1, 2, 10), batches, (seed, spread, settings) => {
    const random = createRandom(seed);
    const rows = settings.map(() => {
      const weights = range(384).map((id) => (id < 370 ? Math.exp(spread * sampleGaussian(random)) : 0));
      const total = sum(weights);
      return weights.map((weight) => Math.fround(weight / total));
    });
    const uniforms = settings.map(() => random());
    const expected = rows.map((row, i) => {
      const token = sampleByBruteForce(row, settings[i], uniforms[i]);
      return { token, probability: row[token] };
    });
    expect(sampleOnDevice(rows, uniforms, settings)).toEqual(expected);
  });
  await fc.assert(property, { seed: 1, numRuns: 60 });
});

test.each([0, 1 - 2 ** -53])("a uniform of %d never samples a token without probability", (uniform) => {
  const row = range(192).map((id) => (id > 69 && id < 80 ? Math.fround(0.1) : 0));
  const settings = [{ temperature: 1 }, { temperature: 1, topK: 30 }];
  for (const { token } of sampleOnDevice([row, row], [uniform, uniform], settings))
    expect(row[token]).toBeGreaterThan(0);
});
