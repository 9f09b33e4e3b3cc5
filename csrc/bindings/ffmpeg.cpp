// The module that links to FFmpeg, as one unit. It has only its version, and a capsule for the core module.

#include <Python.h>

#include "ffmpeg/audio.cpp"
#include "ffmpeg/colours.cpp"
#include "ffmpeg/container.cpp"
#include "ffmpeg/decoder.cpp"
#include "ffmpeg/demuxer.cpp"
#include "ffmpeg/library.cpp"
#include "ffmpeg/packets.cpp"
#include "ffmpeg/samples.cpp"
#include "ffmpeg/video.cpp"

PyMODINIT_FUNC PyInit__ffmpeg() {
  using namespace pyloader;
  static PyModuleDef definition{
      PyModuleDef_HEAD_INIT, "_ffmpeg", nullptr, -1, nullptr, nullptr, nullptr, nullptr, nullptr};
  PyObject* module = PyModule_Create(&definition);
  PyObject* const capsule = PyCapsule_New(const_cast<AvLibrary*>(&ffmpeg_library()), AvLibrary::kCapsuleName, nullptr);
  if (module && (PyModule_AddObjectRef(module, "library", capsule) < 0 ||
                 PyModule_AddStringConstant(module, "version", ffmpeg_version()) < 0)) {
    Py_CLEAR(module);
  }
  Py_XDECREF(capsule);
  return module;
}
