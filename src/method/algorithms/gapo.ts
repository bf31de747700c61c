import { computeClassSizes, type EquivalenceFunction } from "../equivalence-classes.ts";
import { getNonNegativeQualities, type Method } from "../group.ts";

/**
 * Anschel et al. 2025: 1 − (f − 1/L), with f an answer's frequency in its group and L the number of valid answers.
 * Free text has no list of answers. Our reading: f counts equivalent answers, L is the group's size, and the result
 * multiplies quality.
 */
export function createGapo(areEquivalent: EquivalenceFunction): Method {
  return {
    branches: false,
    async reward(group) {
      const sampleCount = group.samples.length;
      const sizes = await computeClassSizes(group, areEquivalent);
      return getNonNegativeQualities(group).map((quality, i) => {
        const diversity = 1 - (sizes[i] / sampleCount - 1 / sampleCount);
        return { reward: quality * diversity, diversity };
      });
    },
  };
}
