// The decoder's operations on a tape, and the loop over its layers.
import { normalizeOutput, runDecoderLayer } from "../../nn/decoder.ts";
import type { DecoderOps } from "../../nn/ops.ts";
import { applyLinearLayers } from "./linear.ts";
import type { Positions, Tape, Variable } from "./tape.ts";

/** q [headDim, heads, tokens], k and v [headDim, kvHeads, tokens] give [heads · headDim, tokens]. */
export type AttentionFunction = (tape: Tape, layer: number, q: Variable, k: Variable, v: Variable) => Variable;

export type KeysAndValues = { k: Variable; v: Variable };

export interface DecoderPass {
  positions: Positions;
  attend: AttentionFunction;
  /** Activation checkpointing: stores one layer's activations at a time, and takes a third longer. */
  recompute?: boolean;
}

/** Maps x [hiddenSize, tokens] to the last hidden state and each layer's keys and values. */
export function runDecoder(tape: Tape, x: Variable, pass: DecoderPass): { hidden: Variable; layers: KeysAndValues[] } {
  const { config } = tape.adaptedModel.model;
  const layers: KeysAndValues[] = [];
  let hiddenState = x;
  for (let layerIndex = 0; layerIndex < config.layerCount; layerIndex++) {
    const input = hiddenState;
    const runLayer = (layerTape: Tape): KeysAndValues & { y: Variable } => {
      const ops = new TapeOps(layerTape, pass);
      const y = runDecoderLayer(ops, config, layerIndex, input);
      return { y, ...(ops.keysAndValues as KeysAndValues) };
    };
    const { y, k, v } = pass.recompute ? tape.checkpoint(runLayer) : runLayer(tape);
    layers.push({ k, v });
    hiddenState = y;
  }
  return { hidden: normalizeOutput(new TapeOps(tape, pass), hiddenState), layers };
}

class TapeOps implements DecoderOps<Variable, Variable[]> {
  private readonly tape: Tape;
  private readonly pass: DecoderPass;
  /** Set by each call of `attention`. */
  keysAndValues?: KeysAndValues;

  constructor(tape: Tape, pass: DecoderPass) {
    this.tape = tape;
    this.pass = pass;
  }

  rmsNorm(name: string, input: Variable): Variable {
    return this.tape.rmsNorm(name, input);
  }

  linear(names: readonly string[], input: Variable): Variable[] {
    return applyLinearLayers(this.tape, names, input);
  }

  addLinear(residual: Variable, name: string, input: Variable): Variable {
    return this.tape.add(residual, this.linear([name], input)[0]);
  }

  swiglu([gate, up]: Variable[]): Variable {
    return this.tape.swiglu(gate, up);
  }

  attention(layerIndex: number, projections: Variable[], headNorms?: readonly [string, string]): Variable {
    const { tape, pass } = this;
    const { headDim } = tape.adaptedModel.model.config;
    const [query, key, v] = projections.map((projection) => {
      const [featureCount, tokenCount] = projection.tensor.shape;
      return tape.reshape(projection, [headDim, featureCount / headDim, tokenCount]);
    });
    const [q, k] = [query, key].map((heads, i) =>
      tape.rope(headNorms ? tape.rmsNorm(headNorms[i], heads) : heads, pass.positions),
    );
    this.keysAndValues = { k, v };
    return pass.attend(tape, layerIndex, q, k, v);
  }
}
