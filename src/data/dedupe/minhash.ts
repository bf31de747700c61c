// Finds earlier texts whose shingles have a Jaccard similarity above a threshold, in constant time per text.
import { range } from "../../util/numbers.ts";
import { Int32HashMap } from "./int32-hash-map.ts";
import { extendHash, mixHash, type Shingles } from "./shingles.ts";

const BIN_BITS = 7;
const BIN_COUNT = 2 ** BIN_BITS;
const EMPTY = 2 ** 31 - 1;
const fillRounds = new Int32Array(BIN_COUNT);

/**
 * The fraction of bins in which two sketches agree estimates the Jaccard similarity. Classic MinHash hashes every
 * shingle once per bin. Here one hash assigns it to one bin, which keeps the minimum, and further rounds only fill empty
 * bins (Dahlgaard, Knudsen and Thorup's fast similarity sketching). Sketches with different salts are independent.
 */
export function computeSketch(shingles: Int32Array, salt: number, sketch = new Int32Array(BIN_COUNT)): Int32Array {
  fillRounds.fill(EMPTY);
  for (let round = 0, filledCount = 0; filledCount < BIN_COUNT; round++) {
    const seed = mixHash(extendHash(salt, round));
    for (let i = 0; i < shingles.length; i++) {
      const hash = mixHash(shingles[i] ^ seed);
      const bin = hash >>> (32 - BIN_BITS);
      if (fillRounds[bin] === EMPTY) {
        fillRounds[bin] = round;
        sketch[bin] = hash;
        filledCount++;
      } else if (hash < sketch[bin] && fillRounds[bin] === round) sketch[bin] = hash;
    }
  }
  return sketch;
}

/** The largest LSH band size at which 90% of pairs with a similarity of exactly `threshold` share a band. */
function computeBandSize(threshold: number): number {
  return (
    range(15, 2).findLast((bandSize) => 1 - (1 - threshold ** bandSize) ** Math.floor(BIN_COUNT / bandSize) >= 0.9) ?? 1
  );
}

export interface Match {
  /** The text's index among the retained texts. */
  index: number;
  exact: boolean;
}

export class SketchIndex {
  private readonly threshold: number;
  private readonly bandSize: number;
  /** Maps the hash of a full text (table 0), or of a band of bins, to the index of the last text with that hash. */
  private readonly tables: Int32HashMap[];
  private readonly keys: Int32Array;
  private readonly sketch = new Int32Array(BIN_COUNT);
  /** The low byte of each bin of each retained text, which is sufficient to estimate similarity. */
  private bytes = new Uint8Array(BIN_COUNT);
  private size = 0;

  /** A `threshold` of 1 finds exact duplicates only. */
  constructor(threshold: number) {
    this.threshold = threshold;
    this.bandSize = computeBandSize(threshold);
    this.tables = range(1 + (threshold < 1 ? Math.floor(BIN_COUNT / this.bandSize) : 0)).map(() => new Int32HashMap());
    this.keys = new Int32Array(this.tables.length);
  }

  /** Returns the match with a retained text. If there is none, retains this text. */
  add({ hashes, textHash }: Shingles, salt: number): Match | undefined {
    const { tables, keys, bandSize, sketch } = this;
    computeSketch(hashes, salt, sketch);
    keys[0] = mixHash(extendHash(salt, textHash));
    for (let band = 1; band < keys.length; band++) {
      let key = 0;
      for (let bin = (band - 1) * bandSize; bin < band * bandSize; bin++) key = extendHash(key, sketch[bin]);
      keys[band] = mixHash(key);
    }
    for (let band = 0; band < keys.length; band++) {
      const index = tables[band].get(keys[band]);
      if (index >= 0 && this.estimateSimilarity(index) >= this.threshold) return { index, exact: band === 0 };
    }
    // A key maps to one text only, so total time stays linear however many texts share a band.
    for (let band = 0; band < keys.length; band++) tables[band].set(keys[band], this.size);
    this.storeSketch();
    return undefined;
  }

  private estimateSimilarity(index: number): number {
    let equalCount = 0;
    for (let bin = 0; bin < BIN_COUNT; bin++)
      if (this.bytes[index * BIN_COUNT + bin] === (this.sketch[bin] & 255)) equalCount++;
    // One in 256 unequal bins has an equal byte.
    return (equalCount / BIN_COUNT - 1 / 256) / (1 - 1 / 256);
  }

  private storeSketch(): void {
    if (this.bytes.length === this.size * BIN_COUNT) {
      const grownBytes = new Uint8Array(2 * this.bytes.length);
      grownBytes.set(this.bytes);
      this.bytes = grownBytes;
    }
    this.bytes.set(this.sketch, this.size++ * BIN_COUNT);
  }
}
