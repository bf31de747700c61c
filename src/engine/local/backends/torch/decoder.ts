// The decoder's operations on a tape, and the loop over its layers.
import { normalizeOutput, runDecoderLayer } from "../../nn/decoder.ts";
import type { DecoderOps } from "../../nn/ops.ts";
import { type Attend, type AttentionContext, attention } from "./ops/attention.ts";
import { linear } from "./ops/linear.ts";
import { rmsNorm } from "./ops/rms-norm.ts";
import { createRotations } from "./ops/rope.ts";
import { swiglu } from "./ops/swiglu.ts";
import { embed } from "./ops/vocabulary.ts";
import { Scope, withScope } from "./runtime/scope.ts";
import type { Tensor } from "./runtime/tensor.ts";
import { type Tape, type Variable, yieldAndCheckSignal } from "./tape.ts";

/** A pass has a multiple of this many rows, which tensor cores need for a column-major matrix. */
export const ROW_ALIGNMENT = 8;

export interface DecoderInput {
  /** i32 [tokens] */
  tokenIds: Tensor;
  positions: Tensor;
  attend: Attend;
  /** The first layers save only their input, and run again in the backward pass. */
  recomputedLayerCount?: number;
}

class TapeOps implements DecoderOps<Variable, Variable> {
  private readonly tape: Tape;
  private readonly context: AttentionContext;

  constructor(tape: Tape, context: AttentionContext) {
    this.tape = tape;
    this.context = context;
  }

  rmsNorm(name: string, input: Variable): Variable {
    return withScope(() => rmsNorm(this.tape, name, input));
  }

  linear(names: readonly string[], input: Variable): Variable {
    return withScope(() => linear(this.tape, names, input, { columnMajor: names[0].endsWith("gate_proj") }));
  }

  addLinear(residual: Variable, name: string, input: Variable): Variable {
    return withScope(() => linear(this.tape, [name], input, { residual }));
  }

  swiglu(gateAndUp: Variable): Variable {
    return withScope(() => swiglu(this.tape, gateAndUp));
  }

  attention(layerIndex: number, queryKeyValue: Variable, headNorms?: readonly [string, string]): Variable {
    return withScope(() => attention(this.tape, this.context, layerIndex, queryKeyValue, headNorms));
  }
}

/** Yields after each layer. `owner` holds the result, the last hidden state. */
function* iterateLayers(tape: Tape, input: DecoderInput, owner: Scope): Generator<void, Variable> {
  const { model } = tape.adaptedModel;
  const { tokenIds, positions, attend, recomputedLayerCount = 0 } = input;
  const ops = new TapeOps(tape, { attend, rotations: owner.run(() => createRotations(model, positions)) });
  using latest = new Scope();
  let hidden = latest.run(() => embed(tape, tokenIds));
  for (let layerIndex = 0; layerIndex < model.config.layerCount; layerIndex++) {
    const runLayer = (layerInput: Variable): Variable => runDecoderLayer(ops, model.config, layerIndex, layerInput);
    const isRecomputed = layerIndex < recomputedLayerCount;
    hidden = latest.replace(latest.run(() => (isRecomputed ? tape.checkpoint(hidden, runLayer) : runLayer(hidden))));
    yield;
  }
  return owner.run(() => normalizeOutput(ops, hidden));
}

/** The last hidden state, [tokens, hiddenSize]. `owner` holds it, and must outlive the backward pass. */
export async function runDecoder(
  tape: Tape,
  input: DecoderInput,
  owner: Scope,
  signal?: AbortSignal,
): Promise<Variable> {
  using layers = iterateLayers(tape, input, owner);
  for (let state = layers.next(); ; state = layers.next()) {
    if (state.done) return state.value;
    await yieldAndCheckSignal(signal);
  }
}

/** `runDecoder` without a turn of the event loop, as a CUDA graph's capture requires. */
export function runDecoderSync(tape: Tape, input: DecoderInput, owner: Scope): Variable {
  const layers = iterateLayers(tape, input, owner);
  for (let state = layers.next(); ; state = layers.next()) if (state.done) return state.value;
}
