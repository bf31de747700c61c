import * as fc from "fast-check";
import { expect, test } from "vitest";
import { computeGrpoLoss } from "../../src/method/loss.ts";
import { closeTo, SEEDED, WORKED_EXAMPLES } from "./helpers.ts";

const SETTINGS = { clip: 0.2, klWeight: 0.04 };

test("the loss and its gradient are PyTorch's, on both sides of every clip", () => {
  for (const { token, loss, gradient } of WORKED_EXAMPLES.losses) {
    const actual = computeGrpoLoss({ ...token, oldLogprob: token.old, referenceLogprob: token.reference }, SETTINGS);
    expect([actual.loss, actual.gradient]).toEqual(closeTo([loss, gradient]));
  }
});

test("the gradient is the loss's slope", async () => {
  const within = (limit: number) => fc.integer({ min: -100 * limit, max: 100 * limit }).map((n) => n / 100);
  const property = fc.property(within(2), within(13), within(3), (shift, gap, advantage) => {
    const at = (h: number) =>
      computeGrpoLoss({ logprob: h - 14, oldLogprob: shift - 14, referenceLogprob: gap - 14, advantage }, SETTINGS);
    expect(at(0).gradient).toBeCloseTo((at(1e-6).loss - at(-1e-6).loss) / 2e-6, 5);
  });
  await fc.assert(property, { ...SEEDED, numRuns: 1000 });
});

test("log-probabilities 100 apart leave the loss and the gradient small", () => {
  for (const [logprob, other] of [
    [-100, 0],
    [0, -100],
  ]) {
    for (const advantage of [-1, 1]) {
      const { loss, gradient } = computeGrpoLoss(
        { logprob, oldLogprob: other, referenceLogprob: other, advantage },
        SETTINGS,
      );
      expect(Math.abs(loss)).toBeLessThan(4);
      expect(gradient).toBe(0);
    }
  }
});
