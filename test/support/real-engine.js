/** The real model on the calling thread, for tests that steer it step by step or reach into its memory. */
import { readModelConfig } from '#worker/architectures/config.js';
import { chooseOperators } from '#worker/devices/choose-operators.js';
import { Cpu } from '#worker/devices/cpu/cpu.js';
import { Decoder } from '#worker/model/decoder/decoder.js';
import { modelGraph } from '#worker/model/decoder/model-graph.js';
import { Runner } from '#worker/model/runner.js';
import { Sampler } from '#worker/model/sampler/sampler.js';
import { packWeights } from '#worker/model/weights/packing.js';
import { PlacedWeights } from '#worker/model/weights/placed-weights.js';
import { openWeights } from '#worker/model/weights/weights.js';

/** `options` are the worker's `operators` and `quantize`. */
export const cpuOperators = (options = {}) => chooseOperators(new Cpu(), 'float32', options).operators;

/** `edit` may change the map of weights before they are packed. */
export function realModel(runtime, folder, { operators = cpuOperators(), device = new Cpu(), edit, ...sizes } = {}) {
  const config = readModelConfig(folder);
  const { context = config.maxPositions, blocks = 64, sequences = 32 } = sizes;
  const decoder = new Decoder(
    runtime,
    device,
    { config, operators },
    { context, sequences, rows: sequences + context },
  );
  decoder.setCache(blocks);
  const weights = openWeights(folder, config);
  edit?.(weights);
  const placed = new PlacedWeights(device);
  placed.replace(packWeights({ ...modelGraph(config, operators), library: operators.library }, weights));
  decoder.setWeights(placed.place());
  placed.fill();
  const sampler = new Sampler(runtime, device.samplesOnHost ? new Cpu() : device, config.vocabSize, sequences);
  return { config, decoder, runner: new Runner(decoder, sampler) };
}
