import type { SourceLocation } from "../records/rows.ts";
import { Int32HashMap } from "./int32-hash-map.ts";
import { computeShingles } from "./shingles.ts";

/** A shorter prompt, such as "Write a story about a dog", occurs within other prompts by chance. */
const MIN_CONTAINED_TOKENS = 13;

/** Detects whether a text contains a prompt of an evaluation set. Shingles are counted exactly, not estimated. */
export class OverlapIndex {
  private readonly threshold: number;
  /** Maps a shingle to the head of a linked list. Each entry has a prompt index and the index of the next entry. */
  private readonly listHeads = new Int32HashMap();
  private readonly promptIndices: number[] = [];
  private readonly nextEntries: number[] = [];
  private readonly prompts: { shingleCount: number; isShort: boolean; location: SourceLocation }[] = [];

  constructor(threshold: number) {
    this.threshold = threshold;
  }

  isEmpty(): boolean {
    return this.prompts.length === 0;
  }

  add(prompt: string, location: SourceLocation): void {
    const { hashes, tokenCount } = computeShingles(prompt);
    const distinctHashes = new Set(hashes);
    for (const hash of distinctHashes) {
      this.nextEntries.push(this.listHeads.get(hash));
      this.listHeads.set(hash, this.promptIndices.push(this.prompts.length) - 1);
    }
    this.prompts.push({ shingleCount: distinctHashes.size, isShort: tokenCount < MIN_CONTAINED_TOKENS, location });
  }

  /** Returns the location of a prompt that one of `texts` contains or, if that prompt is short, nearly equals. */
  findPrompt(texts: readonly string[]): SourceLocation | undefined {
    for (const text of texts) {
      const distinctHashes = new Set(computeShingles(text).hashes);
      const sharedCounts = new Map<number, number>();
      for (const hash of distinctHashes) {
        for (let entry = this.listHeads.get(hash); entry >= 0; entry = this.nextEntries[entry]) {
          sharedCounts.set(this.promptIndices[entry], (sharedCounts.get(this.promptIndices[entry]) ?? 0) + 1);
        }
      }
      for (const [promptIndex, sharedCount] of sharedCounts) {
        const { shingleCount, isShort, location } = this.prompts[promptIndex];
        const unionSize = shingleCount + distinctHashes.size - sharedCount;
        if (sharedCount / (isShort ? unionSize : shingleCount) >= this.threshold) return { ...location };
      }
    }
    return undefined;
  }
}
