/** The real model on the calling thread, for tests that steer it step by step or reach into its memory. */
import { readModelConfig } from '#worker/architectures/config.js';
import { Cpu } from '#worker/devices/cpu/cpu.js';
import { openSource } from '#worker/ground/checkpoint/source.js';
import { Decoder } from '#worker/model/decoder/decoder.js';
import { buildProgram } from '#worker/model/model-spec.js';
import { Runner } from '#worker/model/runner.js';
import { Sampler } from '#worker/model/sampler/sampler.js';
import { openWeights } from '#worker/model/weights/base.js';
import { layoutOf, packWeights } from '#worker/model/weights/packing.js';
import { PlacedWeights } from '#worker/model/weights/placed-weights.js';

/** `options` are the worker's `operators` and `quantize`. */
export const cpuOperators = (options = {}) => new Cpu().operators('float32', options).operators;

/** `edit` may change the map of weights before they are packed. */
export function realModel(runtime, folder, { operators = cpuOperators(), device = new Cpu(), edit, ...sizes } = {}) {
  const config = readModelConfig(folder);
  const { context = config.maxPositions, blocks = 64, states = 32, sequences = 32 } = sizes;
  const program = buildProgram({ config, operators });
  const decoder = new Decoder(runtime, device, program, { context, sequences, rows: sequences + context });
  decoder.setCache({ blocks, states });
  const weights = openWeights(openSource({ folder }), config);
  edit?.(weights);
  const placed = new PlacedWeights(device);
  placed.replace(packWeights(layoutOf(program), weights));
  decoder.setWeights(placed.place());
  placed.fill();
  const custom = device.samplerOperators?.(operators);
  const sampler = new Sampler(runtime, device.samplesOnHost ? new Cpu() : device, config.vocabSize, sequences, custom);
  const runner = Object.assign(new Runner(decoder, sampler), { routes: (...range) => decoder.routes.read(...range) });
  return { config, program, decoder, runner };
}
