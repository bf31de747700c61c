import { computeClassSizes, type EquivalenceFunction } from "../equivalence-classes.ts";
import { getNonNegativeQualities, type Method } from "../group.ts";

const MIN_DIVERSITY = 0.1;

/** Li et al. 2025: quality times the fraction of the other samples that say something else. */
export function createDarling(areEquivalent: EquivalenceFunction): Method {
  return {
    branches: false,
    scalesAdvantages: false,
    async reward(group) {
      const sampleCount = group.samples.length;
      const sizes = await computeClassSizes(group, areEquivalent);
      return getNonNegativeQualities(group).map((quality, i) => {
        const diversity = Math.max(MIN_DIVERSITY, sampleCount === 1 ? 1 : (sampleCount - sizes[i]) / (sampleCount - 1));
        return { reward: quality * diversity, diversity };
      });
    },
  };
}
