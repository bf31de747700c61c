// The layer-level operations that architectures are written in. Each back end implements them for its own tensor type.
// A name is the path of a module in the checkpoint, without ".weight".
import type { EncoderConfig } from "../../../model/config/encoder-config.ts";

/**
 * `Hidden` has one row for each token of a pass. `Projections` holds the outputs of sibling linear layers, which a back
 * end may fuse. In a training pass, each operation also records its backward rule.
 */
export interface DecoderOps<Hidden, Projections> {
  rmsNorm(name: string, input: Hidden): Hidden;
  /** With each layer's bias and LoRA, if it has them. */
  linear(names: readonly string[], input: Hidden): Projections;
  /** residual + linear(input). `residual` must not be used afterwards. */
  addLinear(residual: Hidden, name: string, input: Hidden): Hidden;
  /** silu(gate) · up */
  swiglu(gateAndUp: Projections): Hidden;
  /** Causal attention, after RoPE. `headNorms` name the RMS norms that each query and key head passes through first. */
  attention(layerIndex: number, queryKeyValue: Projections, headNorms?: readonly [string, string]): Hidden;
}

export interface EncoderInput {
  tokens: readonly number[];
  /** The index at which the second text of a pair starts. */
  secondTextStart?: number;
}

/** DeBERTa's additions to attention's scores: query · keys[bucket], and key · queries[bucket]. */
export interface RelativePositions<Hidden> {
  /** One row for each bucket. */
  queries: Hidden;
  keys: Hidden;
  /** `distance` is the query's position minus the key's. */
  getBucket(distance: number): number;
}

/** `Hidden` has one row for each token of `inputs`, which are concatenated. */
export interface EncoderOps<Hidden> {
  readonly config: EncoderConfig;
  readonly inputs: readonly EncoderInput[];
  /** Rows of an embedding matrix. */
  embed(name: string, ids: readonly number[]): Hidden;
  selectRows(input: Hidden, rowIndices: readonly number[]): Hidden;
  add(left: Hidden, right: Hidden): Hidden;
  linear(name: string, input: Hidden): Hidden;
  layerNorm(name: string, input: Hidden): Hidden;
  gelu(input: Hidden): Hidden;
  /** Every token attends to all of its own input. */
  attention(query: Hidden, key: Hidden, value: Hidden, scale: number, relative?: RelativePositions<Hidden>): Hidden;
}
