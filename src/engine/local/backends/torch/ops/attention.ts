// From the fused projections to attention's output: the norm of each head, RoPE, and the pass's own attention.
import type { TorchModel } from "../adapted-model.ts";
import * as aten from "../runtime/aten.ts";
import type { Tensor } from "../runtime/tensor.ts";
import type { Tape, Variable } from "../tape.ts";
import { backpropagateRmsNorm } from "./rms-norm.ts";

export interface AttentionResult {
  /** [tokens, heads, headDim], contiguous. */
  output: Tensor;
  /** What `backward` reads, beside the inputs and the output. */
  saved?: Tensor[];
  /**
   * The gradients of the query, the key and the value. It is given the forward call's tensors again, so that a caller who
   * made them as copies need not keep them. Only a pass that can train has it.
   */
  backward?(outputGradient: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor): Tensor[];
}

/** Each tensor is [tokens, heads or KV heads, headDim]. */
export type Attend = (layerIndex: number, query: Tensor, key: Tensor, value: Tensor) => AttentionResult;

export interface AttentionContext {
  /** From `createRotations`. */
  rotations: Tensor;
  attend: Attend;
}

export function attention(
  tape: Tape,
  { rotations, attend }: AttentionContext,
  layerIndex: number,
  input: Variable,
  headNorms?: readonly [string, string],
): Variable {
  const { model } = tape.adaptedModel;
  const { headCount, kvHeadCount, headDim, normEps } = model.config;
  const rotatedCount = headCount + kvHeadCount;
  const splitHeads = (heads: Tensor): Tensor[] => [
    heads.narrow(1, 0, headCount),
    heads.narrow(1, headCount, kvHeadCount),
  ];
  const getRotatedHeads = (heads: Tensor): Tensor => heads.narrow(1, 0, rotatedCount);
  const getValueHeads = (heads: Tensor): Tensor => heads.narrow(1, rotatedCount, kvHeadCount);
  const heads = input.tensor.unflatten(1, headDim);

  // The norm needs contiguous rows. Normalizing the value heads too, and ignoring them, costs less than a copy.
  const normalize = (): Tensor[] => aten.rmsNorm(heads, [headDim], undefined, normEps);
  const normWeights = headNorms && getNormWeights(model, headNorms);
  const [normalized, inverseRms] = normWeights ? normalize() : [];
  const unrotated = normWeights ? aten.multiply(getRotatedHeads(normalized), normWeights) : getRotatedHeads(heads);
  const rotated = aten.batchMatmul(unrotated, rotations);
  const [query, key] = splitHeads(rotated);
  const result = attend(layerIndex, query, key, getValueHeads(heads));

  return tape.record(result.output.view(-1, headCount * headDim), input.requiresGrad, (saved) => {
    saved.hold([heads, inverseRms, rotated, rotations, result.output, result.saved]);
    return (gradient) => {
      const { backward, output } = result as Required<AttentionResult>;
      const gradients = backward(gradient.unflatten(1, headDim), query, key, getValueHeads(heads), output);
      let headGradients = aten.empty(heads.device, heads.dtype, heads.shape);
      for (const [i, target] of splitHeads(headGradients).entries()) {
        aten.batchMatmulInto(gradients[i], rotations.transpose(), target);
      }
      if (headNorms && normWeights) {
        const weighted = getRotatedHeads(headGradients);
        if (tape.gradients && tape.isTrained(`${headNorms[0]}.weight`)) {
          const byHead = aten.sum(aten.multiply(weighted, getRotatedHeads(normalize()[0])), [0], true, "f32");
          for (const [i, part] of splitHeads(byHead).entries()) {
            aten.addInto(tape.gradients.get(`${headNorms[i]}.weight`), aten.sum(part, [0, 1]));
          }
        }
        aten.multiplyInto(weighted, normWeights, weighted);
        headGradients = backpropagateRmsNorm(headGradients, heads, inverseRms);
      }
      aten.copyInto(getValueHeads(headGradients), gradients[2]);
      tape.addGradient(input, headGradients.view(...input.tensor.shape));
    };
  });
}

/** [heads + KV heads, headDim] */
function getNormWeights({ weights, config }: TorchModel, names: readonly string[]): Tensor {
  return weights.memoize(names[0], () =>
    aten.concatenate(
      [config.headCount, config.kvHeadCount].map((count, i) =>
        weights.get(`${names[i]}.weight`).view(1, -1).expand(0, count),
      ),
      0,
    ),
  );
}
