// The entry point of a text thread.
export { render } from './prompt/render.js';
export { listTrajectories, listTurns } from './sessions/export.js';
