// DeBERTa-v3 with a classification head. It has no absolute positions: disentangled attention adds content-to-position
// and position-to-content scores.
import type { EncoderConfig } from "../../../model/config/encoder-config.ts";
import { clamp, computeOffsets, range } from "../../../util/numbers.ts";
import { type EncoderArchitecture, embed, encode, getSharedShapes } from "./bert.ts";
import type { EncoderOps } from "./ops.ts";

const PROJECTIONS = ["query_proj", "key_proj", "value_proj"];
const RELATIVE_EMBEDDINGS = "encoder.rel_embeddings";

export const deberta: EncoderArchitecture = {
  prefix: "deberta.",
  getShapes: (config) => ({
    ...getSharedShapes(config, PROJECTIONS),
    [`${RELATIVE_EMBEDDINGS}.weight`]: [2 * config.positionBucketCount, config.hiddenSize],
    "encoder.LayerNorm.weight": [config.hiddenSize],
    "encoder.LayerNorm.bias": [config.hiddenSize],
    "pooler.dense.weight": [config.hiddenSize, config.hiddenSize],
    "pooler.dense.bias": [config.hiddenSize],
    "classifier.weight": [2, config.hiddenSize],
    "classifier.bias": [2],
  }),
  forward(ops) {
    const { config } = ops;
    const distances = ops.layerNorm(
      "encoder.LayerNorm",
      ops.embed(RELATIVE_EMBEDDINGS, range(2 * config.positionBucketCount)),
    );
    return encode(ops, embed(ops), (path, input) => {
      const [query, key, value] = PROJECTIONS.map((name) => ops.linear(`${path}.${name}`, input));
      return ops.attention(query, key, value, ((3 * config.hiddenSize) / config.headCount) ** -0.5, {
        queries: ops.linear(`${path}.query_proj`, distances),
        keys: ops.linear(`${path}.key_proj`, distances),
        getBucket: (distance) => getPositionBucket(distance, config),
      });
    });
  },
};

/** The two classes' logits for each input, from the last hidden state of its first token. */
export function classify<Hidden>(ops: EncoderOps<Hidden>, hidden: Hidden): Hidden {
  const starts = computeOffsets(ops.inputs.map(({ tokens }) => tokens.length)).slice(0, -1);
  return ops.linear("classifier", ops.gelu(ops.linear("pooler.dense", ops.selectRows(hidden, starts))));
}

/** The bucket of `distance` = query position − key position: exact for short distances, logarithmic for long ones. */
export function getPositionBucket(
  distance: number,
  config: Pick<EncoderConfig, "positionBucketCount" | "contextLength">,
): number {
  const { positionBucketCount, contextLength } = config;
  const maxExact = Math.floor(positionBucketCount / 2);
  const logRatio = Math.log(Math.abs(distance) / maxExact) / Math.log((contextLength - 1) / maxExact);
  const logBucket = maxExact + Math.ceil(logRatio * (maxExact - 1));
  const offset = Math.abs(distance) <= maxExact ? distance : Math.sign(distance) * logBucket;
  return clamp(positionBucketCount + offset, 0, 2 * positionBucketCount - 1);
}
