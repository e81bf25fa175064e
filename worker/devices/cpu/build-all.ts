// `node dist/worker/devices/cpu/build-all.js FOLDER` fills an `--operator-cache` for machines that have no compiler.
import { buildKernels, builds, usableBuilds } from './build.js';

const options = { operatorCache: process.argv[2] };
usableBuilds(options);
for (const build of Object.keys(builds)) console.log(buildKernels(build, options));
