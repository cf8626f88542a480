// Spells out a kernel's parameter types in its cubin, where compile_kernel reads them.
#pragma once

namespace fusefield {

// `kind` is f, i, u or b for reals, integers, unsigned ones and bool, and ? for all else.
template <typename T>
struct NumberType {
  static constexpr char kind = '?', size = '0';
};

template <typename T>
struct NumberType<const T> : NumberType<T> {};

#define FUSEFIELD_NUMBER(Type, letter)                              \
  template <>                                                       \
  struct NumberType<Type> {                                         \
    static constexpr char kind = letter, size = '0' + sizeof(Type); \
  };
#define FUSEFIELD_INTEGERS(Type) \
  FUSEFIELD_NUMBER(signed Type, 'i') FUSEFIELD_NUMBER(unsigned Type, 'u')
FUSEFIELD_NUMBER(float, 'f')
FUSEFIELD_NUMBER(double, 'f')
FUSEFIELD_NUMBER(bool, 'b')
FUSEFIELD_NUMBER(char, 'i')
FUSEFIELD_INTEGERS(char)
FUSEFIELD_INTEGERS(short)
FUSEFIELD_INTEGERS(int)
FUSEFIELD_INTEGERS(long)
FUSEFIELD_INTEGERS(long long)
#undef FUSEFIELD_INTEGERS
#undef FUSEFIELD_NUMBER

// `access` is v for a value, and r or w for a pointer that is read or may be written.
template <typename T>
struct Parameter : NumberType<T> {
  static constexpr char access = 'v';
};

template <typename T>
struct Parameter<T*> : NumberType<T> {
  static constexpr char access = 'w';
};

template <typename T>
struct Parameter<const T*> : NumberType<T> {
  static constexpr char access = 'r';
};

template <typename Function>
struct Signature;

template <typename... Types>
struct Signature<void(Types...)> {
  char start[21] = "fusefield signature:";
  char codes[sizeof...(Types) + 1][3] = {
      {Parameter<Types>::access, Parameter<Types>::kind, Parameter<Types>::size}..., {';'}};
};

}  // namespace fusefield
