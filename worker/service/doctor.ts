// Says which libraries and devices there are and how to get what is missing, then checks one device.
import { existsSync } from 'node:fs';
import { availableParallelism } from 'node:os';
import { dirname, join } from 'node:path';
import { chooseOperators, type OperatorOptions } from '../devices/choose-operators.js';
import { findGpus, openDevice } from '../devices/devices.js';
import { loadLibrary } from '../ground/onnx/c-api.js';
import { Runtime } from '../ground/onnx/runtime.js';
import { usualLikeness } from '../model/self-check/generated-model.js';
import { selfCheck } from '../model/self-check/self-check.js';

export interface DoctorOptions extends Omit<OperatorOptions, 'quantize'> {
  device: string;
  ortLibrary?: string;
  enforceEager?: boolean;
}

const providerFiles = ['libonnxruntime_providers_shared.so', 'libonnxruntime_providers_cuda.so'];
const driver = 'libcuda.so.1';
const toolkit = ['libcudart.so.13', 'libcublas.so.13', 'libcublasLt.so.13', 'libcurand.so.10', 'libcudnn.so.9'];

/** Prints its findings line by line, and returns whether the device passed. */
export function doctor(options: DoctorOptions, print: (line: string) => void): boolean {
  const item = (name: string, finding: string) => print(`  ${name.padEnd(36)}${finding}`);
  const runtime = new Runtime({ ortLibrary: options.ortLibrary, threads: Math.min(availableParallelism(), 4) });
  try {
    const { library, version } = runtime.api;
    print('Libraries');
    item(`onnxruntime ${version}`, library);
    const found = new Map([
      ...providerFiles.map((file) => [file, existsSync(join(dirname(library), file))] as const),
      ...[...toolkit, driver].map((file) => [file, loads(file)] as const),
    ]);
    for (const [file, present] of found) item(file, present ? 'found' : 'missing');

    print('\nDevices');
    const { count, obstacle } = findGpus(runtime);
    item('cpu', 'usable');
    for (let gpu = 0; gpu < count; gpu++) item(`cuda:${gpu}`, 'usable');
    if (count === 0) item('cuda', `not usable: ${obstacle ?? 'there is no GPU'}`);
    const wantsCuda = /auto|cuda/.test(options.device);
    if (wantsCuda && !found.get(driver)) print('\nFor CUDA, install an NVIDIA driver of version 580 or later.');
    if (wantsCuda && [...providerFiles, ...toolkit].some((file) => !found.get(file))) print(installation(version));

    const { device } = openDevice(runtime, options.device);
    const choices = (['bfloat16', 'float16'] as const).map((stored) => chooseOperators(device, stored, options));
    let healthy = true;
    for (const { operators, warning } of new Map(choices.map((each) => [each.operators.precision, each])).values()) {
      if (warning) print(`\n${warning}`);
      const subject = `${device.name} in ${operators.precision} with the ${operators.name} operators`;
      print(`\nA generated model on ${subject}: its logprobs' gaps from the reference's`);
      // The CPU's operators treat every head size alike, and their reference is slow.
      const like = device.gpu === undefined ? { ...usualLikeness, heads: 16, headSize: 32 } : usualLikeness;
      const { results, tokensPerSecond } = selfCheck(runtime, device, operators, like, options);
      const adapted = selfCheck(runtime, device, operators, like, { ...options, short: true, adapters: true });
      results.push(...adapted.results.filter(({ name }) => name === 'adapters'));
      for (const { name, positions, mean, largest, limits, passed } of results) {
        const gaps = `mean ${mean.toExponential(1)} of ${limits.mean}, largest ${largest.toExponential(1)} of ${limits.largest}`;
        item(name, `${passed ? 'ok' : 'FAILED'} (${positions} positions; ${gaps})`);
        healthy &&= passed;
      }
      const [prefill, decode] = [tokensPerSecond.prefill, tokensPerSecond.decode].map(Math.round);
      item('tokens/s of this tiny model', `${prefill} in prefill, ${decode} in decode`);
    }
    return healthy;
  } finally {
    runtime.close();
  }
}

function loads(file: string): boolean {
  try {
    loadLibrary(file);
    return true;
  } catch {
    return false;
  }
}

function installation(version: string): string {
  return `
For CUDA's libraries, on Linux x64 (2.4 GB; Python 3.11 or later is needed for this step only):
  pip install --target /opt/ort 'onnxruntime-gpu[cuda,cudnn]==${version}'
  export LD_LIBRARY_PATH=/opt/ort/nvidia/cu13/lib:/opt/ort/nvidia/cudnn/lib
  export TOKENWIRE_ORT_LIBRARY=/opt/ort/onnxruntime/capi/libonnxruntime.so.${version}`;
}
