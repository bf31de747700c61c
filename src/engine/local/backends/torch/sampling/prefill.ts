// Runs the uncached ends of new prefixes through the model and into the cache.
import { computeOffsets, range, roundUp } from "../../../../../util/numbers.ts";
import type { TorchAdaptedModel } from "../adapted-model.ts";
import { createCausalSegments } from "../attention/segments.ts";
import { selectAttention } from "../attention/select.ts";
import { ROW_ALIGNMENT, runDecoder } from "../decoder.ts";
import type { Attend } from "../ops/attention.ts";
import * as aten from "../runtime/aten.ts";
import { Scope } from "../runtime/scope.ts";
import type { Tensor } from "../runtime/tensor.ts";
import { uploadIndices } from "../runtime/transfer.ts";
import { Tape } from "../tape.ts";
import type { KvPool } from "./kv-pool.ts";
import { type InsertedPrefix, SCRATCH_SLOT } from "./prefix-tree.ts";

export interface Prefill extends InsertedPrefix {
  tokens: readonly number[];
}

/** The positions from `start` up to `end` of one prefix. */
interface Span {
  prefill: Pick<Prefill, "tokens" | "slots" | "sharedLength">;
  start: number;
  end: number;
}

/** The first position that has to be computed. */
export function getPrefillStart({ tokens, sharedLength, sourceSlots }: Prefill): number {
  return Math.min(sharedLength + sourceSlots.length, tokens.length - 1);
}

/**
 * Returns each prefix's last hidden state, [prefixes, hiddenSize], which `owner` holds. A prefix may share nodes that an
 * earlier one in the list is yet to write.
 */
export async function runPrefills(
  adaptedModel: TorchAdaptedModel,
  pool: KvPool,
  prefills: readonly Prefill[],
  maxPassTokens: number,
  owner: Scope,
): Promise<Tensor> {
  pool.copy(
    prefills.flatMap(({ sourceSlots }) => sourceSlots),
    prefills.flatMap(({ slots, sharedLength, sourceSlots }) =>
      slots.slice(sharedLength, sharedLength + sourceSlots.length),
    ),
  );
  const passes: Span[][] = [];
  let availableTokens = 0;
  for (const prefill of prefills) {
    for (let start = getPrefillStart(prefill); start < prefill.tokens.length;) {
      if (availableTokens === 0) [passes[passes.length], availableTokens] = [[], maxPassTokens];
      const end = Math.min(prefill.tokens.length, start + availableTokens);
      passes[passes.length - 1].push({ prefill, start, end });
      availableTokens -= end - start;
      start = end;
    }
  }
  const computeLastHiddenStates: Tensor[] = [];
  for (const spans of passes) computeLastHiddenStates.push(await runSpans(adaptedModel, pool, spans, owner));
  return owner.run(() => aten.concatenate(computeLastHiddenStates, 0));
}

/** Returns the last hidden states of the spans that end their prefix. */
async function runSpans(
  adaptedModel: TorchAdaptedModel,
  pool: KvPool,
  realSpans: readonly Span[],
  owner: Scope,
): Promise<Tensor> {
  const { model } = adaptedModel;
  const rowOffsets = computeOffsets(realSpans.map(({ start, end }) => end - start));
  const rowCount = rowOffsets[realSpans.length];
  const paddingLength = roundUp(rowCount, ROW_ALIGNMENT) - rowCount;
  const padding = {
    tokens: Array(paddingLength).fill(0),
    slots: Array(paddingLength).fill(SCRATCH_SLOT),
    sharedLength: 0,
  };
  const spans = paddingLength > 0 ? [...realSpans, { prefill: padding, start: 0, end: paddingLength }] : realSpans;

  using passOwner = new Scope();
  const uploadSpans = (list: (span: Span) => readonly number[], dtype?: "i64"): Tensor =>
    passOwner.run(() => uploadIndices(model.device, spans.flatMap(list), dtype));
  const tokenIds = uploadSpans(({ prefill, start, end }) => prefill.tokens.slice(start, end));
  const positions = uploadSpans(({ start, end }) => range(end - start, start));
  // A last token that is computed again leaves its shared slot as it is.
  const writeSlots = uploadSpans(
    ({ prefill, start, end }) => (start < prefill.sharedLength ? [SCRATCH_SLOT] : prefill.slots.slice(start, end)),
    "i64",
  );
  const readSlots = uploadSpans(({ prefill, end }) => prefill.slots.slice(0, end));
  const queryLengths = spans.map(({ start, end }) => end - start);
  const keyLengths = spans.map(({ end }) => end);
  const segments = passOwner.run(() =>
    createCausalSegments(model.device, computeOffsets(queryLengths), computeOffsets(keyLengths)),
  );

  const attendToSegments = selectAttention(model);
  const attend: Attend = (layerIndex, query, key, value) => {
    pool.write(layerIndex, writeSlots, key, value);
    const [keys, values] = pool.read(layerIndex, readSlots);
    return attendToSegments(query, keys, values, segments);
  };
  const hidden = await runDecoder(new Tape(adaptedModel), { tokenIds, positions, attend }, passOwner);
  const lastRows = realSpans.flatMap(({ prefill, end }, i) =>
    end === prefill.tokens.length ? rowOffsets[i + 1] - 1 : [],
  );
  return owner.run(() =>
    lastRows.length > 0
      ? aten.indexSelect(hidden.tensor, 0, uploadIndices(model.device, lastRows))
      : hidden.tensor.narrow(0, 0, 0),
  );
}
