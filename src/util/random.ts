import { hash } from "node:crypto";
import { uniformFloat64 } from "pure-rand/distribution/uniformFloat64";
import { xoroshiro128plusFromState } from "pure-rand/generator/xoroshiro128plus";

/** Returns a uniform sample from [0, 1). */
export type Random = () => number;

function hashParts(parts: readonly (number | string)[]): Buffer {
  return hash("sha256", JSON.stringify(parts), "buffer");
}

/** A 31-bit seed that depends on nothing but its parts, such as (run seed, "rl", step, prompt): no state to resume. */
export function deriveSeed(...parts: (number | string)[]): number {
  return hashParts(parts).readUInt32LE() >>> 1;
}

/** Neighbouring seeds give unrelated streams. */
export function createRandom(...parts: (number | string)[]): Random {
  const bytes = hashParts(parts);
  const generator = xoroshiro128plusFromState([0, 4, 8, 12].map((offset) => bytes.readInt32LE(offset)));
  return () => uniformFloat64(generator);
}

export function sampleGaussian(random: Random): number {
  return Math.sqrt(-2 * Math.log(1 - random())) * Math.cos(2 * Math.PI * random());
}

export function toShuffled<T>(items: readonly T[], random: Random): T[] {
  const result = [...items];
  for (let i = result.length - 1; i > 0; i--) {
    const j = Math.floor(random() * (i + 1));
    [result[i], result[j]] = [result[j], result[i]];
  }
  return result;
}
