// BERT's encoder. DeBERTa differs only in its position encoding.
import type { EncoderConfig } from "../../../model/config/encoder-config.ts";
import { range } from "../../../util/numbers.ts";
import type { EncoderOps } from "./ops.ts";

/** Row-major shapes of the weights, by their names in the checkpoint. */
export type Shapes = Record<string, number[]>;

export interface EncoderArchitecture {
  /** The prefix of the weight names in a checkpoint that has a task head. */
  prefix: string;
  getShapes(config: EncoderConfig): Shapes;
  /** Each token's last hidden state. */
  forward<Hidden>(ops: EncoderOps<Hidden>): Hidden;
}

const PROJECTIONS = ["query", "key", "value"];
const POSITION_EMBEDDINGS = "embeddings.position_embeddings";
const WORD_EMBEDDINGS = "embeddings.word_embeddings";
const TYPE_EMBEDDINGS = "embeddings.token_type_embeddings";

export const bert: EncoderArchitecture = {
  prefix: "bert.",
  getShapes: (config) => ({
    ...getSharedShapes(config, PROJECTIONS),
    [`${POSITION_EMBEDDINGS}.weight`]: [config.contextLength, config.hiddenSize],
  }),
  forward(ops) {
    const { hiddenSize, headCount } = ops.config;
    const positions = ops.inputs.flatMap(({ tokens }) => range(tokens.length));
    return encode(ops, ops.add(embed(ops), ops.embed(POSITION_EMBEDDINGS, positions)), (path, input) => {
      const [query, key, value] = PROJECTIONS.map((name) => ops.linear(`${path}.${name}`, input));
      return ops.attention(query, key, value, (hiddenSize / headCount) ** -0.5);
    });
  },
};

export function getSharedShapes(config: EncoderConfig, projections: readonly string[]): Shapes {
  const { hiddenSize, intermediateSize } = config;
  const shapes: Shapes = { [`${WORD_EMBEDDINGS}.weight`]: [config.vocabSize, hiddenSize] };
  if (config.tokenTypeCount > 0) shapes[`${TYPE_EMBEDDINGS}.weight`] = [config.tokenTypeCount, hiddenSize];
  function addModule(name: string, ...shape: number[]): void {
    shapes[`${name}.weight`] = shape;
    shapes[`${name}.bias`] = [shape[0]];
  }
  addModule("embeddings.LayerNorm", hiddenSize);
  for (const layerIndex of range(config.layerCount)) {
    const layer = `encoder.layer.${layerIndex}`;
    for (const name of projections) addModule(`${layer}.attention.self.${name}`, hiddenSize, hiddenSize);
    addModule(`${layer}.attention.output.dense`, hiddenSize, hiddenSize);
    addModule(`${layer}.attention.output.LayerNorm`, hiddenSize);
    addModule(`${layer}.intermediate.dense`, intermediateSize, hiddenSize);
    addModule(`${layer}.output.dense`, hiddenSize, intermediateSize);
    addModule(`${layer}.output.LayerNorm`, hiddenSize);
  }
  return shapes;
}

/** Each token's embedding, plus that of its segment. */
export function embed<Hidden>(ops: EncoderOps<Hidden>): Hidden {
  const { config, inputs } = ops;
  const words = ops.embed(
    WORD_EMBEDDINGS,
    inputs.flatMap(({ tokens }) => tokens),
  );
  if (config.tokenTypeCount === 0) return words;
  const types = inputs.flatMap(({ tokens, secondTextStart = tokens.length }) =>
    tokens.map((_, i) => Math.min(+(i >= secondTextStart), config.tokenTypeCount - 1)),
  );
  return ops.add(words, ops.embed(TYPE_EMBEDDINGS, types));
}

/** Runs the post-norm layers. `attend` receives the path of a layer's attention weights. */
export function encode<Hidden>(
  ops: EncoderOps<Hidden>,
  embeddings: Hidden,
  attend: (path: string, input: Hidden) => Hidden,
): Hidden {
  const addOutput = (path: string, update: Hidden, residual: Hidden): Hidden =>
    ops.layerNorm(`${path}.output.LayerNorm`, ops.add(ops.linear(`${path}.output.dense`, update), residual));
  let hidden = ops.layerNorm("embeddings.LayerNorm", embeddings);
  for (const layerIndex of range(ops.config.layerCount)) {
    const layer = `encoder.layer.${layerIndex}`;
    hidden = addOutput(`${layer}.attention`, attend(`${layer}.attention.self`, hidden), hidden);
    hidden = addOutput(layer, ops.gelu(ops.linear(`${layer}.intermediate.dense`, hidden)), hidden);
  }
  return hidden;
}
