// Llama, Qwen2 and Qwen3. They differ only in biases, a norm on queries and keys, and the rotary frequencies.
// A back end embeds the tokens and loops over the layers, so that it can checkpoint or yield between them.
import type { ModelConfig } from "../../../model/config/model-config.ts";
import type { DecoderOps } from "./ops.ts";

export function runDecoderLayer<Hidden, Projections>(
  ops: DecoderOps<Hidden, Projections>,
  config: ModelConfig,
  layerIndex: number,
  input: Hidden,
): Hidden {
  const layer = `model.layers.${layerIndex}`;
  const attention = `${layer}.self_attn`;
  const mlp = `${layer}.mlp`;

  const queryKeyValue = ops.linear(
    [`${attention}.q_proj`, `${attention}.k_proj`, `${attention}.v_proj`],
    ops.rmsNorm(`${layer}.input_layernorm`, input),
  );
  const headNorms = config.qkNorm ? ([`${attention}.q_norm`, `${attention}.k_norm`] as const) : undefined;
  const attended = ops.addLinear(input, `${attention}.o_proj`, ops.attention(layerIndex, queryKeyValue, headNorms));

  const gateAndUp = ops.linear(
    [`${mlp}.gate_proj`, `${mlp}.up_proj`],
    ops.rmsNorm(`${layer}.post_attention_layernorm`, attended),
  );
  return ops.addLinear(attended, `${mlp}.down_proj`, ops.swiglu(gateAndUp));
}

/** Turns the last layer's output into the hidden state that a head reads. */
export function normalizeOutput<Hidden>(ops: DecoderOps<Hidden, unknown>, input: Hidden): Hidden {
  return ops.rmsNorm("model.norm", input);
}
