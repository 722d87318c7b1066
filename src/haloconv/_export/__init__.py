"""`haloconv export`: plans and kernels for C callers. Each module uses only those before it.

requests     what a C caller asks for, and its key in a bundle
sources      requests from suites, case files and the runtime's own log lines
recording    the launches that the Python path would make for one
bundle       the file format, whose other side is c/bundle.h
folder       the bundle and the sources in c/, written where the user wants them
"""
