// Sequence packing without padding: a shared prefix is computed once, and the suffixes are concatenated.
import { commonPrefixLength, roundUp, splitIntoChunks, sum } from "../../../util/numbers.ts";

export interface PackableSequence {
  tokens: readonly number[];
  /** Ascending positions whose hidden state is requested. Nothing after the last is computed. */
  outputs: readonly number[];
}

export interface PassLimits {
  /** Tokens in a micro-batch. */
  packTokens: number;
  /** Above this many tokens in a micro-batch and its prefix, activations are recomputed rather than kept. */
  keptTokens: number;
}

/** One of `Packable.outputs`. */
export interface OutputPosition {
  sequence: number;
  index: number;
  /** The row in the batch's hidden states. */
  row: number;
}

export interface Segment {
  /** −1 for a shared prefix or padding. */
  sequence: number;
  /** Its rows in the batch. */
  start: number;
  length: number;
  /** The rows of its shared prefix, if that is in the same batch. */
  prefix?: { start: number; length: number };
}

/** One micro-batch. */
export interface PackedBatch {
  tokens: number[];
  positions: number[];
  segments: Segment[];
}

/** Micro-batches that share a prefix. */
export interface PrefixGroup {
  prefix?: PackedBatch;
  batches: PackedBatch[];
}

/** If sharing a prefix saves fewer tokens than this, the prefix's separate pass costs more than it saves. */
const MIN_SAVED_TOKENS = 64;

/** `maxPrefixTokens` bounds a batch's number of sequences times the length of their prefix. */
export function groupByPrefix(
  sequences: readonly PackableSequence[],
  packTokens: number,
  maxPrefixTokens = Number.POSITIVE_INFINITY,
): PrefixGroup[] {
  const getPrompt = (index: number): readonly number[] => sequences[index].tokens.slice(0, sequences[index].outputs[0]);
  // Adjacent sequences with the same prompt are a rollout group. The others may still share a system prompt.
  const runs: number[][] = [];
  sequences.forEach(({ outputs }, index) => {
    if (outputs.length === 0) return;
    const run = runs.at(-1);
    if (run && `${getPrompt(run[0])}` === `${getPrompt(index)}`) run.push(index);
    else runs.push([index]);
  });
  const isRolloutGroup = (run: number[]): boolean =>
    (run.length - 1) * getPrompt(run[0]).length >= 2 * MIN_SAVED_TOKENS;
  const groups = [...runs.filter(isRolloutGroup), runs.filter((run) => !isRolloutGroup(run)).flat()].filter(
    ({ length }) => length > 0,
  );

  return groups.map((members) => {
    const first = getPrompt(members[0]);
    const commonLength = members.reduce(
      (min, index) => Math.min(min, commonPrefixLength(first, getPrompt(index))),
      Infinity,
    );
    const prefixLength = (members.length - 1) * commonLength >= MIN_SAVED_TOKENS ? commonLength : 0;
    const prefix =
      prefixLength > 0 ? createBatch([{ sequence: -1, tokens: first.slice(0, prefixLength) }], 0) : undefined;
    const suffixes = members.map((sequence) => {
      const { tokens, outputs } = sequences[sequence];
      return { sequence, tokens: tokens.slice(prefixLength, outputs[outputs.length - 1] + 1) };
    });
    const maxSequenceCount = Math.max(1, Math.min(members.length, Math.floor(maxPrefixTokens / prefixLength)));
    const batches = splitEvenly(suffixes, packTokens).flatMap((parts) => splitIntoChunks(parts, maxSequenceCount));
    return { prefix, batches: batches.map((parts) => createBatch(parts, prefixLength)) };
  });
}

/**
 * Merges the prefix groups that fit into one batch, each with its prefix, so that small groups share a pass. A GPU is
 * idle for most of a pass over a few hundred tokens.
 */
export function mergeSmallPrefixGroups(
  groups: readonly PrefixGroup[],
  packTokens: number,
  maxPrefixTokens: number,
): PrefixGroup[] {
  const merged: PackedBatch[] = [];
  const largeGroups: PrefixGroup[] = [];
  let prefixTokenCount = 0;
  for (const group of groups) {
    const { prefix, batches } = group;
    const tokenCount = (prefix?.tokens.length ?? 0) + batches[0].tokens.length;
    if (batches.length > 1 || (prefix && tokenCount > packTokens)) {
      largeGroups.push(group);
      continue;
    }
    const last = merged.at(-1);
    const addedPrefixTokens = batches[0].segments.length * (prefix?.tokens.length ?? 0);
    prefixTokenCount += addedPrefixTokens;
    if (!last || last.tokens.length + tokenCount > packTokens || prefixTokenCount > maxPrefixTokens) {
      merged.push({ tokens: [], positions: [], segments: [] });
      prefixTokenCount = addedPrefixTokens;
    }
    const target = merged[merged.length - 1];
    const prefixRows = prefix && { start: target.tokens.length, length: prefix.tokens.length };
    if (prefix) appendBatch(target, prefix);
    appendBatch(target, batches[0], prefixRows);
  }
  return [...largeGroups, ...merged.map((batch) => ({ batches: [batch] }))];
}

function appendBatch(
  target: PackedBatch,
  { tokens, positions, segments }: PackedBatch,
  prefix?: Segment["prefix"],
): void {
  const offset = target.tokens.length;
  target.segments = target.segments.concat(
    segments.map((segment) => ({ ...segment, start: offset + segment.start, prefix })),
  );
  target.tokens = target.tokens.concat(tokens);
  target.positions = target.positions.concat(positions);
}

/** A copy with a further segment that belongs to no sequence, so that its length is a multiple of `alignment`. */
export function padBatch(batch: PackedBatch, alignment: number): PackedBatch {
  const padded = { ...batch };
  const paddingLength = roundUp(batch.tokens.length, alignment) - batch.tokens.length;
  if (paddingLength > 0) appendBatch(padded, createBatch([{ sequence: -1, tokens: Array(paddingLength).fill(0) }], 0));
  return padded;
}

/** The outputs of `batch`, by ascending row. */
export function listOutputs(batch: PackedBatch, sequences: readonly PackableSequence[]): OutputPosition[] {
  return batch.segments.flatMap(({ sequence, start }) =>
    (sequences[sequence]?.outputs ?? []).map((position, index) => ({
      sequence,
      index,
      row: start + position - batch.positions[start],
    })),
  );
}

interface Part {
  sequence: number;
  tokens: readonly number[];
}

/** Splits `parts` into batches of about equal size. A part longer than `limit` gets its own batch. */
function splitEvenly(parts: readonly Part[], limit: number): Part[][] {
  const total = sum(parts.map(({ tokens }) => tokens.length));
  const target = total / Math.ceil(total / limit);
  const batches: Part[][] = [];
  let size = Number.POSITIVE_INFINITY;
  for (const part of parts) {
    if (size >= target || size + part.tokens.length > limit) {
      batches.push([]);
      size = 0;
    }
    batches[batches.length - 1].push(part);
    size += part.tokens.length;
  }
  return batches;
}

function createBatch(parts: readonly Part[], firstPosition: number): PackedBatch {
  const batch: PackedBatch = { tokens: [], positions: [], segments: [] };
  for (const { sequence, tokens } of parts) {
    batch.segments.push({ sequence, start: batch.tokens.length, length: tokens.length });
    tokens.forEach((token, i) => {
      batch.tokens.push(token);
      batch.positions.push(firstPosition + i);
    });
  }
  return batch;
}
