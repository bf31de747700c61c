import { splitIntoChunks } from "../../../../util/numbers.ts";
import type { BackendPassOptions } from "../../backend.ts";
import type { PackableSequence } from "../../batching/packing.ts";
import { SCORE_HEAD } from "../../model.ts";
import type { GgmlAdaptedModel } from "./adapted-model.ts";
import { type OutputHead, runPass } from "./training/pass.ts";

export async function computeOutputStates(
  adaptedModel: GgmlAdaptedModel,
  sequences: readonly PackableSequence[],
  options: Omit<BackendPassOptions, "gradients">,
): Promise<Float32Array[]> {
  const states: Float32Array[] = [];
  const scoreHead = adaptedModel.model.weights.tensors.get(SCORE_HEAD);
  const head: OutputHead = ({ g }, hidden, outputs) => {
    const computeLastHiddenStates = g.gatherRows(hidden.tensor, g.indices(outputs.map(({ row }) => row)));
    const result = g.addOutput(scoreHead ? g.matmul(scoreHead, computeLastHiddenStates) : computeLastHiddenStates);
    g.endStage(() => {
      for (const [i, values] of splitIntoChunks([...g.device.read(result)], result.shape[0]).entries()) {
        states[outputs[i].sequence] = Float32Array.from(values);
      }
    });
  };
  await runPass(adaptedModel, sequences, head, options);
  return states;
}
